"""Spins of −1 and +1, whose conditionals are logistic regressions."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from pyro.util import ignore_jit_warnings
from torch import Tensor
from torch.jit import is_tracing
from torch.nn.functional import logsigmoid

from pyro_ising.families.family import Family
from pyro_ising.families.levels import Missing
from pyro_ising.families.spins import Spins, read_spins
from pyro_ising.graphs.columns import Data
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.polynomial import local_fields
from pyro_ising.graphs.topology import TopologyLike
from pyro_ising.utils.arguments import preview, require_choice
from pyro_ising.utils.tensors import holds, require_width


@dataclass(frozen=True)
class Binary(Family):
    """`p(y | η) = 1 / (1 + exp(−2·η·y))`."""

    has_unit_square = True

    def loss(self, fields: Tensor, values: Tensor) -> Tensor:
        return self._log_probability(fields, values).neg_()

    def residual(self, fields: Tensor, values: Tensor) -> Tensor:
        # tanh η = 2·sigmoid(2η) − 1, which takes under half the time.
        return torch.add(values + 1, (2 * fields).sigmoid_(), alpha=-2)

    def curvature(self, fields: Tensor, values: Tensor) -> Tensor:
        up = (2 * fields).sigmoid_()
        return torch.addcmul(up, up, up, value=-1).mul_(4)

    def start(self, mean: Tensor) -> Tensor:
        return mean.atanh()

    def draw(self, fields: Tensor, noise: Tensor) -> Tensor:
        return 2 * (noise > torch.sigmoid(-2 * fields)).to(fields) - 1

    def contains(self, values: Tensor) -> Tensor:
        return values.abs() == 1

    def log_pseudolikelihood(self, graph: Hypergraph, coupling: Tensor, field: Tensor, values: Tensor) -> Tensor:
        # `Ising.log_prob` is this, so it is spared two changes of sign.
        return self._log_probability(local_fields(graph, coupling, field, values), values).sum(-1)

    @staticmethod
    def _log_probability(fields: Tensor, values: Tensor) -> Tensor:
        return logsigmoid(2 * values * fields)

    def read(self, data: Data, topology: TopologyLike | None, positive: Hashable, missing: Missing = None) -> Spins:
        return read_spins(data, topology, positive=positive, missing=missing)


BINARY = Binary()

FamilyLike: TypeAlias = Family | Literal["binary"]


def as_family(family: FamilyLike) -> Family:
    if not isinstance(family, Family):
        require_choice("family", family, ("binary",))
        return BINARY
    return family


def require_binary(family: Family, feature: str) -> None:
    if family != BINARY:
        raise ValueError(f"{feature} is for binary spins alone, got the family {type(family).__name__}.")


def checked_spins(name: str, spins: Tensor, num_nodes: int, dtype: torch.dtype) -> Tensor:
    """Spins as floats of at least this precision. Other values raise or, where no error can, become NaN.

    The check ignores Pyro's validation flag, which is off inside MCMC.
    """
    require_width(name, spins, num_nodes)
    spins = spins.to(torch.promote_types(spins.dtype, dtype))
    is_spin = BINARY.contains(spins)
    verdict = holds(is_spin)
    if verdict is False:
        with ignore_jit_warnings():
            strays = spins.detach()[~is_spin]
            if strays.isnan().any():
                raise ValueError(
                    f"{name} must hold only -1 and +1, but has NaN. Missing spins can't be scored as they are. "
                    "Wrap a Pyro model in calibrate, which imputes them, or fill them with sample(given=...)."
                )
            raise ValueError(
                f"{name} must hold only -1 and +1, but has {preview(strays.unique().tolist())}. "
                "Convert 0/1 or boolean data with as_spins."
            )
    # A trace is replayed on values that this check never sees.
    if verdict is None or is_tracing():
        return torch.where(is_spin.all(-1, keepdim=True), spins, torch.nan)
    return spins
