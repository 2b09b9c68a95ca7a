"""Do two groups share their couplings? A test by simulation."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.data.rereading import PerRow, read_second_group, was_read_from
from pyro_ising.data.simulation import whole_counts
from pyro_ising.estimation.covariance import LEAST_ROWS
from pyro_ising.estimation.finishing import LIKELIHOOD
from pyro_ising.fitting.all_terms import fit
from pyro_ising.fitting.fitted import Fit, estimated, require_fit
from pyro_ising.fitting.kinetic_models import NullSeries
from pyro_ising.fitting.null_tables import NullTables
from pyro_ising.fitting.parameter_result import term_name
from pyro_ising.fitting.recipe import Recipe, Result, Selection, joined
from pyro_ising.fitting.resampling import MOST_PER_BATCH, refitted
from pyro_ising.fitting.shared_couplings import fit_shared
from pyro_ising.fitting.units import Units, joint_labels, partners
from pyro_ising.graphs.columns import Data, occurrences
from pyro_ising.graphs.lags import arrow_label
from pyro_ising.graphs.topology import Topology
from pyro_ising.utils.arguments import preview, require_choice, require_count
from pyro_ising.utils.devices import delivered, for_doubles
from pyro_ising.utils.display import Displayed
from pyro_ising.utils.executors import in_counts, require_executor, spread
from pyro_ising.utils.modes import plain_modes

if TYPE_CHECKING:
    import pandas as pd

_LEVEL = 0.05


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Displayed):
    """The outcome of `compare`. Print it for a reading.

    Attributes:
        first, second: Each group's `Fit`.
        topology: The terms that were compared.
        coupling: Both groups' couplings on those terms, `(1 + permutations, 2, terms)`, with the real tables first.
        null: Whether the groups were `"unpaired"` or `"paired"`. Results of earlier releases have
            `"permuted"`, and their statistics aren't centred.

    Examples:
        >>> groups = Ising(Topology.grid(1, 3), 0.5).sample((2, 200))
        >>> list(compare(*groups, permutations=19).summary().columns)
        ['first', 'second', 'difference', 'p_value', 'adjusted_p_value']
    """

    first: Fit
    second: Fit
    topology: Topology
    coupling: Tensor
    null: Literal["unpaired", "paired", "permuted"] = "permuted"

    @property
    def coding(self) -> tuple[Hashable, Hashable]:
        """The first group's values that were read as −1 and +1."""
        return self.first.coding

    @property
    def difference(self) -> Tensor:
        """The first group's couplings less the second's."""
        return self._differences[0]

    @property
    def strength(self) -> Tensor:
        """Each group's `Σ|coupling|`."""
        return self.coupling[0].abs().sum(-1)

    @property
    def statistics(self) -> dict[str, Tensor]:
        """Those of `"strength"` and `"structure"`, each `(1 + permutations,)`, with the real tables' first."""
        strength = self._deviations(self.coupling.abs().sum(-1).diff()[:, 0])
        return {"strength": strength, "structure": self._deviations(self._differences).amax(-1)}

    @property
    def strength_p_value(self) -> Tensor:
        """For the difference in `strength`, two-sided."""
        return _rank_first(self.statistics["strength"])

    @property
    def structure_p_value(self) -> Tensor:
        """For the largest difference in any one coupling."""
        return _rank_first(self.statistics["structure"])

    @property
    def p_value(self) -> Tensor:
        """For each term's difference on its own, two-sided."""
        return _rank_first(self._deviations(self._differences))

    @property
    def adjusted_p_value(self) -> Tensor:
        """For each term, allowing for all of them: Westfall and Young's step-down on standardised differences."""
        sizes = self._deviations(self._differences)
        sizes = sizes / sizes.square().mean(0).sqrt().clamp(min=1e-12)
        rising = sizes[0].argsort()
        stepped = _rank_first(sizes[:, rising].cummax(-1).values)
        return stepped.flip(0).cummax(0).values.flip(0)[rising.argsort()]

    def summary(self) -> pd.DataFrame:
        """Each term's couplings and p-values."""
        import pandas as pd

        columns = dict(zip(("first", "second"), self.coupling[0], strict=True))
        columns |= {name: getattr(self, name) for name in ("difference", "p_value", "adjusted_p_value")}
        names = pd.Index(
            [term_name("coupling", term, self.first.design.lags) for term in self.topology.terms], name="parameter"
        )
        return pd.DataFrame({name: values.tolist() for name, values in columns.items()}, names)

    def _to_save(self, with_rows: bool) -> Comparison:
        return replace(self, first=self.first._to_save(with_rows), second=self.second._to_save(with_rows))

    def _term_name(self, position: int) -> object:
        term, lags = self.topology.term(position), self.first.design.lags
        return arrow_label(term, lags) if lags else term

    def __repr__(self) -> str:
        largest = int(self._deviations(self._differences)[0].argmax())
        differing = [self._term_name(term) for term in (self.adjusted_p_value <= _LEVEL).nonzero()[:, 0].tolist()]
        count, is_centred = len(self.coupling) - 1, self.null != "permuted"
        runs = f"{count} simulations with shared couplings" if is_centred else f"{count} permutations"
        # Shrinkage and noise make the groups' estimates differ even where their couplings don't.
        strengths = self.coupling[1:].abs().sum(-1).mean(0)
        expected = f", where shared couplings give {strengths[0]:.3g} and {strengths[1]:.3g}" * is_centred
        return "\n".join(
            [
                f"{'Paired comparison' if self.null == 'paired' else 'Comparison'} by {self.first.estimator} of "
                f"{self.first.data.describe()} and {self.second.data.describe()}, over {runs}.",
                f"Total strength: {self.strength[0]:.3g} and {self.strength[1]:.3g}{expected}, "
                f"p = {self.strength_p_value:.3g}.",
                f"Structure: the {'least expected' if is_centred else 'largest'} difference is "
                f"{self.difference[largest]:.3g}, at {self._term_name(largest)!r}, "
                f"p = {self.structure_p_value:.3g}.",
                f"Terms that differ at the 5% level, allowing for all {self.topology.num_terms}: "
                f"{preview(differing) or 'none'}.",
            ]
        )

    def _deviations(self, values: Tensor) -> Tensor:
        # The real value is in the mean too, so that it is treated as the simulated ones are.
        return (values if self.null == "permuted" else values - values.mean(0)).abs()

    @property
    def _differences(self) -> Tensor:
        return self.coupling[:, 0] - self.coupling[:, 1]


@plain_modes()
def compare(
    first: Data,
    second: Data,
    estimator: Callable[..., Fit] = fit,
    permutations: int = 999,
    *,
    paired: bool = False,
    weights: tuple[Data, Data] | None = None,
    clusters: tuple[Data, Data] | None = None,
    serial: bool | None = None,
    counts: bool | None = None,
    lags: int = 0,
    executor: Executor | None = None,
) -> Comparison:
    """Test whether two groups' couplings differ in overall strength, in structure, or in single terms.

    The null hypothesis is that the groups share their couplings. Each has its own fields, so the items may be commoner
    in one. Both groups are simulated from that model again and again, with their own sizes and missing cells, and the
    estimator is run on each.

    With couplings A and B, let `S = Σ|A_t| − Σ|B_t|` and `D_t = A_t − B_t`, and let a bar be the mean over the real and
    simulated tables. The statistics are `|S − S̄|`, `max|D_t − D̄_t|` and each `|D_t − D̄_t|`. If k simulations give at
    least the real value, `p = (1 + k) / (1 + permutations)`.

    Args:
        first: A table.
        second: Another with the same columns.
        estimator: A function from a table to a `Fit`, such as `decimate` or `partial(lasso, rule="and")`.
        permutations: The number of simulations.
        paired: Whether the same people are in both tables. The rows of two frames are paired by their index, and others
            by position.
        weights: Those of each group's rows, as in `fit`. Either may be None.
        clusters: Each group's labels, as in `fit`. A label that both groups have is one cluster.
        serial: As in `fit`, for both groups.
        counts: As in `fit`, for both groups.
        lags: Likewise. Each group's series is then simulated from its own first steps.
        executor: As in `bootstrap`.

    References:
        van Borkulo et al. (2023). Comparing network structures on three aspects: a permutation test. Psychological
        Methods 28(6).

    Examples:
        >>> first, second = (Ising(Topology.grid(1, 3), [0.5, last]).sample((500,)) for last in (0.5, -0.5))
        >>> (compare(first, second, permutations=99).adjusted_p_value <= 0.01).tolist()
        [False, False, True]
    """
    permutations = require_count("permutations", permutations)
    require_choice("paired", paired, (True, False))
    require_executor(executor)
    weights, clusters = _pair("weights", weights), _pair("clusters", clusters)
    given = {"weights": weights[0], "clusters": clusters[0], "serial": serial, "counts": counts, "lags": lags or None}
    options = {name: value for name, value in given.items() if value is not None}
    fitted = require_fit(estimator(first, **options), "estimator's result")
    _require_comparable(fitted.data, first, weights[0], clusters[0])
    if not was_read_from(fitted.data, fitted.recipe.positive, first):
        raise ValueError(
            "The estimator changed the first table, and won't see the second. Prepare both before compare."
        )
    other = read_second_group(fitted.data, fitted.recipe.positive, second, PerRow(weights[1], None, clusters[1]))
    _require_comparable(other, second, weights[1], clusters[1])
    fits, recipe = _fitted_alike(fitted, other)
    groups, units = [each.data.to("cpu") for each in fits], None
    # A tied model is seldom true of many rows, so their variation is measured, as for its standard errors.
    is_measured = fitted.design.tied and min(float(group.size) for group in groups) >= LEAST_ROWS
    if paired and fitted.design.lags:
        raise ValueError("With lags, each step is new given its past, so there is nothing to pair. Leave paired out.")
    if not fitted.design.lags and (paired or is_measured or not all(group.rows.are_independent for group in groups)):
        tables = first, second
        units = Units.of(groups, partners(tables, groups) if paired else None, joint_labels(tables, clusters))
    models = fit_shared(groups, fitted.design.to("cpu"), recipe)
    null = NullSeries(models) if fitted.design.lags else NullTables(models, units)
    topology, coupling = _refitted(fits, recipe, null, permutations, executor)
    if fitted.design.lags:
        # Simulated series have no dependence beyond the model's, which real ones may.
        widening = coupling.new_tensor([max(group.design_effect, 1) ** 0.5 - 1 for group in groups])[:, None]
        coupling[1:] += widening * (coupling[1:] - coupling[1:].mean(0))
    coupling = delivered(coupling, fits[1].data.result_device)
    return Comparison(fits[0], fits[1], topology, coupling, "paired" if paired else "unpaired")


def _pair(name: str, values: tuple[Data, Data] | None) -> tuple[Data, Data]:
    if values is None:
        return None, None
    if not isinstance(values, tuple | list) or len(values) != 2:
        raise ValueError(f"{name} must be a pair, with the first group's and then the second's.")
    return values[0], values[1]


def _require_comparable(group: Dataset, table: Data, weights: Data, clusters: Data) -> None:
    if group.varies_by_row:
        raise ValueError("compare takes no covariates about rows, since the estimator's can't serve both groups.")
    if group.has_row_effects or group.has_unlisted_pairs:
        raise ValueError("compare takes no row_effects, and for so wide a table it needs a topology in the estimator.")
    if group.batch_shape:
        raise ValueError("compare takes one table for each group, but got a batch. Loop over it.")
    if not group.topology.num_terms:
        raise ValueError("compare needs some terms to compare, but the topology has none.")
    has_own_weights = weights is None and occurrences(table) is None and group.is_weighted
    if has_own_weights or (clusters is None and group.rows.clusters is not None):
        raise ValueError("The estimator has weights or clusters of its own. Give compare a pair, one for each group.")
    if group.rows.are_counts and not group.lags:
        whole_counts(group)


def _refitted(
    fits: list[Fit], recipe: Recipe, null: NullTables | NullSeries, total: int, executor: Executor | None
) -> tuple[Topology, Tensor]:
    """The terms that any fit has, and the couplings `(1 + simulations, 2, terms)`."""
    originals, data, device = (
        [each.result._replace(path=None) for each in fits],
        fits[0].data,
        fits[0].data.spins.device,
    )

    def simulate(count: int) -> list[Result]:
        return [refitted(recipe, own, batch.to(device)) for own, batch in zip(originals, null.draw(count), strict=True)]

    # A selection takes its tables one at a time, so it loses nothing by smaller jobs.
    step = min(null.per_batch, MOST_PER_BATCH) if isinstance(recipe, Selection) else null.per_batch
    first, second = zip(originals, *spread(simulate, in_counts(total, step), executor, "Simulating"), strict=True)
    design, estimate, *_ = joined([*first, *second], data.topology.hypergraph)
    return data.topology.with_graph(design.graph), torch.stack(design.coupling(estimate.theta).chunk(2), 1)


def _fitted_alike(first: Fit, second: Dataset) -> tuple[list[Fit], Recipe]:
    """Both groups' fits and the recipe for their simulations. If either needs maximum likelihood, all take it."""
    fits = [first, estimated(first.recipe, second).warned()]
    recipe = first.recipe.for_resamples(each for fitted in fits for each in fitted.finishes)
    if recipe.method == LIKELIHOOD:
        fits = [fitted.on_its_terms(recipe) if fitted.method == "pseudo" else fitted for fitted in fits]
    return fits, recipe


def _rank_first(values: Tensor) -> Tensor:
    """The p-value of the first values among all of them. Ties count against it."""
    return delivered(for_doubles(values >= values[0] - 1e-9).double().mean(0), values.device)
