"""Pairs of tables under the null hypothesis of `compare`.

The shared model's parameters are only estimates, and draws from it would add its noise to their own: a lasso would
keep more terms in them than in the data. So the tables are steered to the data's sufficient statistics under the null,
which are each group's sums for its fields, and both groups' total for each coupling. Given those, the parameters no
longer matter.

Where rows depend on each other, a table has as many independent rows as they are worth. Its other statistics are
steered too, to random targets that vary as the real ones do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.imputation import impute
from pyro_ising.estimation.resemblance import LEAST_UNTIED_ROWS
from pyro_ising.fitting.group_tables import GroupTables
from pyro_ising.fitting.shared_couplings import MOST_PARAMETERS, GroupModel
from pyro_ising.fitting.steering import steer
from pyro_ising.fitting.units import Units
from pyro_ising.utils.seeding import count_generator, random_tensor

_SPINS_PER_BATCH, _MOST_PER_BATCH = 2**22, 200
# The mean square of a step in the gap, which leaves about a third of them accepted.
_SQUARED_STEP = 6.0
# Added to each sum's variance, so that one row can always change a count that is nearly fixed.
_SLACK = 2.0
# Slots that are a small share of the rows need only close the gap, and not also mix.
_SWEEPS, _SWEEPS_OF_FEW, _FEW_SLOTS = 16, 3, 0.1


class NullTables:
    """A source of tables for each group. `units` says which rows depend on each other, if any do.

    Attributes:
        per_batch: How many pairs of tables to draw at a time.
    """

    def __init__(self, models: Sequence[GroupModel], units: Units | None) -> None:
        sizes = [max(round(float(model.conditionals.data.effective_size)), 1) for model in models]
        parameters = models[0].conditionals.size
        is_steered = min(sizes) >= LEAST_UNTIED_ROWS and 0 < parameters <= MOST_PARAMETERS
        if units and parameters and not is_steered:
            raise ValueError(
                f"To allow for paired or dependent rows, compare needs each group to be worth {LEAST_UNTIED_ROWS} "
                f"independent rows, and takes up to {MOST_PARAMETERS} parameters. These groups are worth {sizes[0]} "
                f"and {sizes[1]}, and have {parameters}."
            )
        groups = self._groups = [
            GroupTables(model, size, is_steered) for model, size in zip(models, sizes, strict=True)
        ]
        steering = _ToRandomTargets(groups, units) if units else _Steering(groups)
        self._steering = steering if is_steered else None
        spins = sum(group.width for group in groups) * models[0].conditionals.design.graph.num_nodes
        self.per_batch = min(max(_SPINS_PER_BATCH // spins, 1), _MOST_PER_BATCH)
        # The first draw makes the pools and targets, which copies of this on other machines have to share.
        self.draw(1)

    def draw(self, count: int) -> list[Dataset]:
        """A batch for each group."""
        bulks = [group.bulk(count) for group in self._groups]
        chosen = self._steering.slots_for(bulks) if self._steering else [torch.empty(0).long()] * 2
        return [group.assembled(bulk, own) for group, bulk, own in zip(self._groups, bulks, chosen, strict=True)]


class _Steering:
    """To the data's sufficient statistics. A vector of sums has the first group's, and then the second's."""

    def __init__(self, groups: list[GroupTables]) -> None:
        self.groups, self.design = groups, groups[0].null.conditionals.design

    def slots_for(self, bulks: list[Dataset]) -> Sequence[Tensor]:
        """For each group, its slots' places in its pool, `(tables, slots)`."""
        count, slots = len(bulks[0].spins), [group.slots for group in self.groups]
        sums = torch.cat([group.sums(bulk) for group, bulk in zip(self.groups, bulks, strict=True)], 1)
        # The features are centred, or their sums would lose the gap to rounding.
        sums += torch.cat([group.slots * group.pool_statistics.double().mean(0) for group in self.groups])
        gaps = ((sums - self.targets(count)) @ self.to_gap).float()
        sizes = torch.tensor([len(group.pool) for group in self.groups])
        pools = torch.stack([sizes.cumsum(0) - sizes, sizes.cumsum(0)], 1).repeat_interleave(torch.tensor(slots), 0)
        rows = torch.cat(
            [random_tensor(torch.randint, len(group.pool), (count, group.slots)) for group in self.groups], 1
        )
        rows += pools[:, 0]
        is_few = sum(slots) < _FEW_SLOTS * sum(group.size for group in self.groups)
        sweeps = _SWEEPS_OF_FEW if is_few else _SWEEPS
        steer(self._features.numpy(), rows.numpy(), pools.numpy(), gaps.numpy(), sweeps, count_generator())
        return torch.split(rows - pools[:, 0], slots, 1)

    def targets(self, count: int) -> Tensor:
        return self.observed.expand(count, -1)

    @cached_property
    def observed(self) -> Tensor:
        return torch.cat([group.observed_sums() for group in self.groups])

    @cached_property
    def covariance(self) -> Tensor:
        """That of the sums over independent rows."""
        return torch.block_diag(*(group.size * group.covariance for group in self.groups))  # type: ignore[no-any-return]

    @cached_property
    def sufficient(self) -> Tensor:
        """The matrix that takes sums, on its left, to the null hypothesis's sufficient statistics."""
        couplings, fields = self.design.split(torch.eye(self.design.size, dtype=torch.float64))
        return torch.cat([couplings.repeat(2, 1), torch.block_diag(fields, fields)], 1)

    @property
    def steered(self) -> Tensor:
        """The matrix that takes sums to the statistics that are steered."""
        return self.sufficient

    @cached_property
    def looseness(self) -> float:
        """The variance that the chain allows a gap, over the variance that it would have without steering."""
        whole = _with_slack(self.steered.T @ self.covariance @ self.steered)
        steps = [
            2 * float(torch.linalg.solve(whole, part.T @ group.covariance @ part).trace())
            for group, part in zip(self.groups, self.steered.chunk(2), strict=True)
        ]
        return max(steps) / _SQUARED_STEP

    @cached_property
    def to_gap(self) -> Tensor:
        root = torch.linalg.cholesky(_with_slack(self.looseness * self.steered.T @ self.covariance @ self.steered))
        return torch.linalg.solve_triangular(root, self.steered.T, upper=False).T.contiguous()  # type: ignore[no-any-return]

    @cached_property
    def _features(self) -> Tensor:
        centred = (group.pool_statistics - group.pool_statistics.double().mean(0).float() for group in self.groups)
        return torch.cat([rows @ part.float() for rows, part in zip(centred, self.to_gap.chunk(2), strict=True)])


class _ToRandomTargets(_Steering):
    """A target has the data's sufficient statistics. Its others come from the units' residuals, with random signs."""

    def __init__(self, groups: list[GroupTables], units: Units) -> None:
        super().__init__(groups)
        self._units = units

    @cached_property
    def steered(self) -> Tensor:
        return torch.eye(2 * self.design.size, dtype=torch.float64)

    def targets(self, count: int) -> Tensor:
        # The chain goes only this share of the way to a target, and has noise of its own.
        share = 1 / (1 + self.looseness)
        noise = self._units.signs(count) @ self._residuals * math.sqrt(1 - share + share**2) / share
        free = self._expected + noise
        return free + (self.observed - free) @ self._onto_sufficient

    @cached_property
    def _onto_sufficient(self) -> Tensor:
        """The regression of the sums on their sufficient statistics."""
        cross = self.sufficient.T @ self.covariance
        return self.sufficient @ torch.linalg.solve(_with_slack(cross @ self.sufficient, 1e-3), cross)  # type: ignore[no-any-return]

    @cached_property
    def _expected(self) -> Tensor:
        return torch.cat([group.expected_sums() for group in self.groups])

    @cached_property
    def _residuals(self) -> Tensor:
        """Each unit's part of the sums' deviation from their means, `(units, sums)`."""
        parts = zip(self.groups, self._expected.chunk(2), self._units.of_rows, strict=True)
        return torch.cat([self._by_unit(*part) for part in parts], 1)

    def _by_unit(self, group: GroupTables, expected: Tensor, units: Tensor) -> Tensor:
        conditionals, theta = group.null
        data, covariance = conditionals.data, _with_slack(group.size * group.covariance)
        spins = (impute(conditionals.model(theta[0]), data) if data.is_incomplete else data).spins[0]
        # What each row adds to the group's own estimate of the couplings, to first order.
        inverse, shares = self.design.split(torch.linalg.inv(covariance)).couplings, data.weights[0] / data.size
        influence = (group.size * group.null.statistics(spins).double() - expected) @ inverse
        # Rows that happen to lack a rare event vary less than the model says that they could.
        wanted = group.size**2 * (inverse * (group.covariance @ inverse)).sum(0)
        influence *= (wanted / (shares @ influence.square()).clamp(min=1e-300)).sqrt().clamp(min=1)
        by_unit = influence.new_zeros(len(self._units.counts), influence.shape[1])
        by_unit.index_add_(0, units, influence * shares[:, None])
        return by_unit / self._units.counts.clamp(min=1)[:, None] @ self.design.split(covariance).couplings.T


def _with_slack(covariance: Tensor, slack: float = _SLACK) -> Tensor:
    return covariance + torch.diag(slack + 1e-9 * covariance.diagonal())
