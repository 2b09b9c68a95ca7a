"""Whether chains have converged, by split R-hat and effective sample sizes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor

MOST_R_HAT = 1.05
LEAST_EFFECTIVE = 100


class Diagnostics(NamedTuple):
    r_hat: Tensor
    ess: Tensor

    @classmethod
    def of(cls, records: Tensor) -> Diagnostics:
        """For records `(chains, length, parameters)`. A term that no draw includes has nothing to object to."""
        total = records.shape[:2].numel()
        parts = [(split_gelman_rubin(part), _effective_size(part)) for part in records.split(1024, -1)]
        r_hat, ess = map(torch.cat, zip(*parts, strict=True))
        is_still = (records == records[:1, :1]).flatten(0, 1).all(0)
        never = is_still & (records[0, 0] == 0)
        r_hat = r_hat.where(~is_still, torch.inf).where(~never, 1)
        return cls(r_hat, ess.where(~is_still, 1).where(~never, total))

    @property
    def failing(self) -> Tensor:
        return ~((self.r_hat <= MOST_R_HAT) & (self.ess >= LEAST_EFFECTIVE))

    @property
    def passed(self) -> bool:
        return not self.failing.any()


def _effective_size(records: Tensor) -> Tensor:
    """By Geyer's monotone sequence, and at most the number of records.

    Pyro's own spreads the NaN of one constant column over all the others.
    """
    chains, length, _ = records.shape
    means = records.mean(1, keepdim=True)
    power = torch.fft.rfft(records - means, 2 * length, dim=1).abs().square().mean(0)
    covariances = torch.fft.irfft(power, dim=0)[: length - length % 2] / length
    correlations = 1 - (covariances[0] - covariances) / (covariances[0] + means.var(0))
    pairs = (correlations[::2] + correlations[1::2]).clamp(min=0).cummin(0).values
    return chains * length / (2 * pairs.sum(0) - 1).clamp(min=1)  # type: ignore[no-any-return]
