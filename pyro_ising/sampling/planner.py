"""The default sampler: for each parameter set, the cheapest method that can vouch for its draws."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyro_ising import exact
from pyro_ising.exact.ordering import MAX_WIDTH
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling import certified
from pyro_ising.sampling.clusters import Clusters, suits_clusters
from pyro_ising.sampling.diagnosed import BUDGETED_DRAWS, Budget, diagnosed
from pyro_ising.sampling.ensemble import Ensemble
from pyro_ising.sampling.kernels.numba_kernel import sweep_nanoseconds
from pyro_ising.sampling.sampler import MixingError, Outcome, Report, Sampler, indices_of
from pyro_ising.sampling.tempering import Tempering

# A method yields draws for some, all or none of the sets that it is given.
Method = Callable[[Parameters, int], Iterable[Outcome | None]]

BASE_BUDGET = 30e9  # nanoseconds of a nominal core
_BUDGETED_SWEEPS = 10_000  # what a large model gets instead, if that is more
_SETS_PER_BUDGET = 1024


@dataclass(frozen=True)
class Auto(Sampler):
    """The default sampler. Its draws are exact, certified or diagnosed, or it raises `MixingError`.

    For each parameter set it takes the first of these that works: enumeration, where that is instant; Glauber
    dynamics certified by Dobrushin's condition; coupling from the past; variable elimination; and then Glauber
    dynamics, Swendsen–Wang or parallel tempering, judged by diagnostics. Diagnostics can miss a phase that no
    start falls into. `Ising.draw` tells which method served.

    On n nodes with a `dobrushin_margin` of η, a certified draw takes `⌈log(n / ε) / η⌉` sweeps. The diagnostics ask,
    among other things, that at most a tenth of each observable's variance lies between replicas.

    Args:
        effort: A factor on the budget. At 1, a small model is refused after about half a minute of one core.
        exact: False switches enumeration and variable elimination off.
        tolerance: The total variation distance ε that a certified draw stays within.

    References:
        - Daskalakis, Dikkala and Kamath (2017). Concentration of multilinear functions of the Ising model with
          applications to network data. NIPS 2017, Definition 1 and Lemma 1.
        - Propp and Wilson (1996). Exact sampling with coupled Markov chains and applications to statistical
          mechanics. Random Structures and Algorithms 9.
        - Dechter. Bucket elimination: a unifying framework for reasoning.
        - Syed, Bouchard-Côté, Deligiannidis and Doucet (2021). Non-reversible parallel tempering: a scalable highly
          parallel MCMC scheme. arXiv:1905.02939.

    Examples:
        >>> Ising(Topology.grid(8, 8), 0.5, sampler=Auto(effort=10)).sample().shape
        torch.Size([64])
    """

    effort: float = 1.0
    exact: bool = True
    tolerance: float = 1e-6

    def __post_init__(self) -> None:
        if not (isinstance(self.effort, Real) and self.effort > 0):
            raise ValueError(f"effort must be a positive number, got {self.effort!r}.")
        if not (isinstance(self.tolerance, Real) and 0 < float(self.tolerance) < 1):
            raise ValueError(f"tolerance must lie between 0 and 1, got {self.tolerance!r}.")

    def draw(self, model: Parameters, count: int) -> tuple[Tensor, list[Report]]:
        reports = [Report("no sampling", "exact", "every spin is clamped", tuple(range(model.num_sets)))]

        def draw_free(model: Parameters) -> Tensor:
            spins, reports[:] = self._draw_free(model, count)
            return spins

        return model.for_doubles().on_free_nodes(count, draw_free).char().to(model.device), reports

    def budget(self, graph: Hypergraph, sets: int, count: int) -> Budget:
        chains = max(min(sets * count, BUDGETED_DRAWS), Ensemble.wanted_replicas)
        return Budget(self.effort * max(BASE_BUDGET, _BUDGETED_SWEEPS * sweep_nanoseconds(graph, 1, chains)))

    def reaches_exactly(self, model: Parameters) -> bool:
        """Whether elimination is switched on and within its limits."""
        return self.exact and exact.find_plan(model.graph) is not None

    def _draw_free(self, model: Parameters, count: int) -> tuple[Tensor, list[Report]]:
        def cheap_exact(model: Parameters, count: int) -> Iterator[Outcome]:
            # Planning an elimination would itself cost a larger model more than sampling does.
            if model.num_nodes <= 20:
                glauber_nanoseconds = 100 * sweep_nanoseconds(model.graph, model.num_sets, count)
                yield from self._draw_exactly(model, count, 1e6 + glauber_nanoseconds)

        methods: list[Method] = [
            cheap_exact,
            lambda model, count: [certified.dobrushin(model.to(torch.float32), count, self.tolerance)],
            lambda model, count: [certified.from_the_past(model.to(torch.float32), count)],
            self._draw_exactly_if_affordable,
            self._draw_by_component,
        ]
        return _draw_with_fallbacks(methods, model, count)

    def _draw_exactly(self, model: Parameters, count: int, nanoseconds: float) -> Iterator[Outcome]:
        plan = exact.find_plan(model.graph) if self.exact else None
        if plan is not None and plan.nanoseconds(model.num_sets, count) <= nanoseconds:
            report = Report(str(plan), "exact", "the model is small or thin enough", tuple(range(model.num_sets)))
            yield Outcome(exact.draw(model, count), report)

    def _draw_exactly_if_affordable(self, model: Parameters, count: int) -> Iterator[Outcome]:
        """Exactness is worth a second, even where diagnosed draws might come sooner."""
        return self._draw_exactly(model, count, 1e9 + 1000 * sweep_nanoseconds(model.graph, model.num_sets, count))

    def _draw_by_component(self, model: Parameters, count: int) -> Iterator[Outcome]:
        """Serve each large component apart, so that a hard one doesn't hold up the rest."""
        for first in range(0, model.num_sets, _SETS_PER_BUDGET):
            batch = model.select_sets(slice(first, first + _SETS_PER_BUDGET))
            budget = self.budget(model.graph, batch.num_sets, count)
            spins = model.field.new_empty(batch.num_sets, count, model.num_nodes, dtype=torch.int8)
            reports: list[Report] = []
            for nodes in _component_groups(batch):
                spins[..., torch.from_numpy(nodes)], found = self._draw_group(batch.select_nodes(nodes), count, budget)
                where = "" if nodes.all() else f", for {nodes.sum()} of the spins"
                reports += [replace(report, reason=report.reason + where) for report in found]
            for report in reports:
                yield Outcome(spins[list(report.sets)], _renumbered(report, range(first, first + len(spins))))

    def _draw_group(self, model: Parameters, count: int, budget: Budget) -> tuple[Tensor, list[Report]]:
        def run(kind: type[Ensemble], model: Parameters, count: int) -> Iterator[Outcome]:
            return diagnosed(kind, model.to(torch.float32), count, budget)

        def clusters(model: Parameters, count: int) -> Iterator[Outcome]:
            # Clusters are found on the CPU, so a model on another device moves there for the whole run.
            on_cpu = model.to(torch.device("cpu"))
            suited = suits_clusters(on_cpu)
            if suited.any():
                for spins, report in run(Clusters, on_cpu.select_sets(suited), count):
                    yield Outcome(spins.to(model.device), _renumbered(report, indices_of(suited)))

        def raise_mixing_error(model: Parameters, count: int) -> Iterator[Outcome]:
            raise MixingError(
                f"Could not reach equilibrium on {model.num_nodes} coupled spins"
                + (f" for {model.num_sets} parameter sets" if model.num_sets > 1 else "")
                + f": {'; '.join(budget.findings)}. For a larger budget pass "
                f"sampler=Auto(effort={10 * self.effort:g}). For a fixed one, without checks, pass "
                "sampler=Glauber(sweeps)."
            )

        budget.findings.clear()
        methods: list[Method] = [
            self._draw_exactly_if_affordable,
            partial(run, Ensemble),
            clusters,
            lambda model, count: self._draw_exactly(model, count, budget.nanoseconds),
            partial(run, Tempering),
            raise_mixing_error,
        ]
        return _draw_with_fallbacks(methods, model, count)


class Hasty(Auto):
    """For draws that only steer a fit: it takes diagnosed ones wherever elimination would keep the caller waiting."""

    def _draw_exactly(self, model: Parameters, count: int, nanoseconds: float) -> Iterator[Outcome]:
        glauber_nanoseconds = 1000 * sweep_nanoseconds(model.graph, model.num_sets, count)
        return super()._draw_exactly(model, count, min(nanoseconds, 1.5e7 + glauber_nanoseconds))


def _draw_with_fallbacks(methods: list[Method], model: Parameters, count: int) -> tuple[Tensor, list[Report]]:
    """Give each method the sets that the ones before it left."""
    pending = list(range(model.num_sets))
    outcomes: list[Outcome] = []
    for method in methods:
        remaining = model.select_sets(pending) if outcomes else model
        new_outcomes = [
            Outcome(spins, _renumbered(report, pending)) for spins, report in filter(None, method(remaining, count))
        ]
        outcomes += new_outcomes
        pending = sorted(set(pending).difference(*(report.sets for _, report in new_outcomes)))
        if not pending:
            break
    spins = outcomes[0].spins
    if len(outcomes) > 1:
        spins = spins.new_empty(model.num_sets, count, model.num_nodes)
        for part, report in outcomes:
            spins[list(report.sets)] = part
    return spins, [report for _, report in outcomes]


def _renumbered(report: Report, sets: Sequence[int]) -> Report:
    return replace(report, sets=tuple(sets[position] for position in report.sets))


def _component_groups(model: Parameters) -> list[NDArray[np.bool_]]:
    """Each large component, and the small ones together, which exact inference always reaches."""
    components = model.graph.components
    groups = np.where(np.bincount(components)[components] > MAX_WIDTH, components, -1)
    return [groups == group for group in np.unique(groups)]
