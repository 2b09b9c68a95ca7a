"""Whether chains have converged, by split R-hat and effective sample sizes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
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
        parts = [(split_gelman_rubin(part), effective_sample_size(part)) for part in records.split(1024, -1)]
        r_hat, ess = map(torch.cat, zip(*parts, strict=True))
        is_still = (records == records[:1, :1]).flatten(0, 1).all(0)
        never = is_still & (records[0, 0] == 0)
        r_hat = r_hat.where(~is_still, torch.inf).where(~never, 1)
        # Draws that alternate can be worth more than independent ones, and the estimate can then come out negative.
        return cls(r_hat, ess.where(ess > 0, total).clamp(max=total).where(~is_still, 1).where(~never, total))

    @property
    def shortfall(self) -> float:
        """About how many times longer the chains need to be."""
        return max(LEAST_EFFECTIVE / float(self.ess.min()), min((float(self.r_hat.max()) - 1) / (MOST_R_HAT - 1), 1e6))

    @property
    def passed(self) -> bool:
        return self.shortfall <= 1
