"""The result of any estimator."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_ising import exact
from pyro_ising.data.dataset import Dataset
from pyro_ising.data.imputation import LEAST_COPIES
from pyro_ising.data.rereading import PerRow, read_like, read_one_like
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.siblings import distribution_of
from pyro_ising.estimation import scoring
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.covariance import LEAST_ROWS, StandardErrors, standard_errors
from pyro_ising.estimation.design_effects import design_effects
from pyro_ising.estimation.finishing import LIKELIHOOD
from pyro_ising.estimation.observed_terms import observed_shares, require_observed_transitions
from pyro_ising.estimation.offset_bias import require_little_bias, require_little_inflation
from pyro_ising.fitting.kinetic_models import kinetic_model
from pyro_ising.fitting.notes import doubts, on_simulating, on_withheld_rows
from pyro_ising.fitting.parameter_result import ParameterResult
from pyro_ising.fitting.recipe import Recipe, Result, Selection
from pyro_ising.graphs.columns import Data
from pyro_ising.graphs.topology import Label, Term
from pyro_ising.sampling.sampler import Sampler
from pyro_ising.selection.path import Path
from pyro_ising.utils.arguments import require_choice
from pyro_ising.utils.modes import on_demand, plain_modes
from pyro_ising.utils.seeding import private_seed

if TYPE_CHECKING:
    import pandas as pd

# Showing a fit shouldn't take longer than about a second.
_MOST_SHOWN_ERRORS, _MOST_SHOWN_WORK = 2048, 2e10


class FitWarning(UserWarning):
    """Some estimates are finite only by convention, the optimiser didn't converge, or a model can't be simulated.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=FitWarning):
        ...     fit([[1, 0], [1, 1], [1, 0]]).constant
        (0,)
    """


class Findings(NamedTuple):
    """What a fit works out from its rows on demand, and so has to save.

    Attributes:
        standard_errors: Of the couplings, the fields and the field's coefficients. None past their size limit.
    """

    standard_errors: tuple[Tensor, ...] | None
    constant: tuple[Label, ...]
    unobserved: tuple[Term, ...]
    notes: tuple[str, ...]


class Fit(ParameterResult):
    """A fitted model, with its standard errors and the recipe that made it.

    For a batch of data sets, everything has the batch's leading axes. With covariates about rows, the model has
    a further batch axis over the rows.

    Attributes:
        topology: The nodes, and the terms that were kept.
        coding: The data's values that were read as −1 and +1.

    Examples:
        >>> data = Ising(Topology.complete(3), 0.5).sample((500,))
        >>> fitted = fit(data)
        >>> fitted.converged, fitted.coupling_se.shape, list(fitted.summary().columns)
        (True, torch.Size([3]), ['estimate', 'se', 'note'])
    """

    def __init__(self, recipe: Recipe, data: Dataset, result: Result) -> None:
        self.recipe, self.data = recipe, data
        self.design, self.estimate, self._path, self.finishes = result

    @on_demand
    def model(self) -> Ising | Any:
        """The fitted `Ising`, or with lags `KineticIsing`. After selection its topology holds only the kept terms."""
        if self.design.lags:
            return kinetic_model(self.conditionals, self.estimate.theta.view(*self.data.batch_shape, -1))
        theta, distribution = self.estimate.theta, distribution_of(self.data.family)
        # The terms that any selection in a batch kept may together be out of reach.
        is_exact = self.recipe.method == "exact" and exact.find_plan(self.design.graph)
        coupling, field = (
            self._shaped(self.design.coupling(theta)[:, None]),
            self._shaped(self.conditionals.field(theta)),
        )
        return distribution(self.topology, coupling, field, likelihood="exact" if is_exact else None)

    @property
    def sampler(self) -> Sampler | None:
        """The model's, if it has been made, since a user may have given it another."""
        return getattr(vars(self).get("model"), "sampler", None)

    @classmethod
    def restored(cls, recipe: Recipe, data: Dataset, result: Result, findings: Findings, is_exact: bool) -> Fit:
        """A fit whose path is complete, and which needn't read its rows for anything that it shows."""
        fitted = cls(recipe, data, result)
        if not (is_exact or data.lags):  # as for an exact fit that an earlier release pickled
            fitted.model = Ising(fitted.model.topology, *fitted.model.unexpanded_parameters)
        errors, constant, unobserved, notes = findings
        vars(fitted).update(path=result.path, constant=constant, unobserved=unobserved, _simulation_notes=notes)
        if errors is not None:
            vars(fitted).update(_standard_errors=errors)
        return fitted

    @property
    def findings(self) -> Findings:
        has_errors = "_standard_errors" in vars(self) or not (
            self.data.withheld or (self.data.is_incomplete and self.design.size > DENSE_LIMIT)
        )
        errors = self._standard_errors if has_errors else None
        return Findings(errors, self.constant, self.unobserved, self._simulation_notes)

    @plain_modes()
    @private_seed()
    def _to_save(self, with_rows: bool) -> Fit:
        data, findings = self.data.to_save(with_rows), self.findings
        if findings.standard_errors and not with_rows and self.data.varies_by_row:
            # Each row's field and its error would give its covariates away.
            field = self._errors_of(self.conditionals.with_data(data)).field
            findings = findings._replace(standard_errors=self._errors._replace(field=field))
        result = self.result._replace(path=self.path)
        return Fit.restored(self.recipe, data, result, findings, self.has_exact_model)

    @property
    def has_exact_model(self) -> bool:
        return getattr(self.model, "likelihood", None) == "exact"

    @property
    def method(self) -> str | tuple[str, ...]:
        """The method that gave the estimate, never `"auto"`. For a batch, a flat tuple of them."""
        # In a series, the conditionals' product is the likelihood.
        methods = tuple("exact" if self.design.lags and each == "pseudo" else each for each in self._methods)
        return methods if self.data.batch_shape else methods[0]

    @property
    def estimator(self) -> str:
        """The estimator's name, with the method that it ended on."""
        methods = set(self._methods)
        name = str(self.recipe.with_method(methods.pop()) if len(methods) == 1 else self.recipe)
        return name.replace("pseudo-", "") if self.design.lags else name

    @property
    def result(self) -> Result:
        return Result(self.design, self.estimate, self._path, self.finishes)

    @on_demand
    def path(self) -> Path | None:
        """The models that `decimate` or the joint `lasso` passed through on one data set."""
        return self._path and self.recipe.finish_path(self._path, self.conditionals, self.estimate.theta)

    @property
    def converged(self) -> bool | Tensor:
        """Whether the optimiser reached its tolerance: a bool, or a tensor of them for a batch."""
        converged = self.estimate.converged.view(self.data.batch_shape)
        return converged.to(self.data.result_device) if self.data.batch_shape else bool(converged)

    @property
    def coupling_se(self) -> Tensor:
        """Standard errors shaped like `model.coupling`. After selection they take the kept terms as given."""
        return self._shaped(self._errors.coupling[:, None]).expand(*self.field_se.shape[:-1], -1)

    @property
    def field_se(self) -> Tensor:
        """Shaped like `model.field`. With row effects, the offsets are taken as known."""
        if self.design.lags and self.data.varies_by_row:
            return self._shaped(self._errors.coefficients[:, :1] * self.design.has_intercept)
        errors = self._shaped(self._errors.field)
        return errors.expand_as(self.model.field) if self.data.has_row_effects else errors

    @on_demand
    def row_effects(self) -> Tensor | None:
        """Each row's offset `(rows,)`, if they were asked for. `model.field` includes them."""
        if not self.data.has_row_effects or self.data.withheld:
            return None
        offsets = self.conditionals.offsets(self.estimate.theta)
        return self._shaped(offsets.masked_fill(self.data.is_empty[..., None], torch.nan))[..., 0]

    @property
    def slopes(self) -> Tensor:
        """The change in the field per unit of each covariate: `(covariates, nodes)`, or `(covariates, 1)` if shared."""
        return self._slopes_of(self.design.to_raw @ self.design.field_coefficients(self.estimate.theta))

    @property
    def slopes_se(self) -> Tensor:
        return self._slopes_of(self._errors.coefficients)

    @on_demand
    def constant(self) -> tuple[Label, ...]:
        """The nodes that never vary. They have no couplings, and the field of half a contrary observation."""
        if not self.design.has_node_intercepts:
            return ()
        nodes = (self.data.series or self.data).topology.nodes
        return tuple(
            dict.fromkeys(nodes[node % len(nodes)] for node in self.data.is_constant.any(0).nonzero()[:, 0].tolist())
        )

    @property
    def separated(self) -> tuple[Term | Label, ...]:
        """The terms and nodes whose optimum is infinite. A normal prior of sd 2 keeps their estimates finite."""
        flagged = self.estimate.separated.any(0).nonzero()[:, 0].tolist()
        return tuple(dict.fromkeys(self._name(position).owner for position in flagged))

    @on_demand
    def unobserved(self) -> tuple[Term, ...]:
        """The terms whose nodes were never all observed in one row. Their couplings are held at zero."""
        never = (observed_shares(self.design.graph, self.data) == 0).any(0) & (not self.design.tied)
        return tuple(self.topology.term(term) for term in never.nonzero()[:, 0].tolist())

    @property
    @plain_modes()
    def notes(self) -> tuple[str, ...]:
        """What a reader of the estimates should know, including whether the model's draws resemble the data."""
        return (*doubts(self), *self._simulation_notes, *on_withheld_rows(self.data, self.design))

    @on_demand
    def _simulation_notes(self) -> tuple[str, ...]:
        return tuple(on_simulating(self, self._methods))

    @plain_modes()
    def log_likelihood(
        self, data: Data, *, covariates: Data = None, clusters: Data = None, stderr: float | None = None
    ) -> Tensor:
        """Each row's normalised `log p(x)`, whatever the method of fit. Compare models by it, on held-out rows.

        It is the log weight less log Z. Missing cells are summed out. Beyond exact reach log Z is estimated by
        annealing, on a fixed seed, and all the rows share its error.

        Args:
            data: Rows, read as the fit's own were. A batch of tables broadcasts with a batch of fits.
            covariates: Those of these rows. Covariates about the nodes, or about the fit's own rows, carry over.
            clusters: With lags, which series each row belongs to. A row's value is then given those before it, or 0.
            stderr: The error allowed in log Z. By default 0.01, rising to 0.1 from 50 to 500 nodes.

        Returns:
            A tensor `(..., rows)`.

        Examples:
            >>> fitted = fit(Ising(Topology.complete(2), 0.5).sample((100,)))
            >>> fitted.log_likelihood([[1, 1], [1, -1], [-1, 1], [-1, -1]]).exp().sum()
            tensor(1.0000)
        """
        rows = read_like(self.data, self.recipe.positive, data, PerRow(None, covariates, clusters), to_fit=False)
        theta = self.estimate.theta.view(*self.data.batch_shape, -1)
        return rows.as_result(scoring.log_likelihood(self.conditionals.with_data(rows), theta, stderr))

    @plain_modes()
    def refit(self, data: Data, *, weights: Data = None, covariates: Data = None, clusters: Data = None) -> Fit:
        """Run the same recipe, selection included, on new data or on a batch `(..., rows, nodes)` of data sets.

        If this fit went on to maximum likelihood, so does the new one, starting from here.

        After a fit to one network given as a vector, a matrix is a batch of networks. Weights `(..., rows)` are a
        batch too.

        The fit's own rows, found by a frame's index, keep their weights, covariates, clusters and order in time, unless
        new ones are given. A tensor of other values, such as the model's draws, keeps only the covariates.
        """
        repeating = self.recipe.for_resamples(self.finishes)
        recipe = repeating if repeating.method == LIKELIHOOD else self.recipe
        return estimated(recipe, self.read(data, weights, covariates, clusters), self.result).warned()

    def on_its_terms(self, recipe: Recipe) -> Fit:
        """This fit by pseudo-likelihood, taken through another recipe's last step."""
        return Fit(recipe, self.data, recipe.finished(self.result, self.data))

    def read(self, data: Data, weights: Data = None, covariates: Data = None, clusters: Data = None) -> Dataset:
        """New data, read as this fit's own were."""
        return read_like(self.data, self.recipe.positive, data, PerRow(weights, covariates, clusters))

    def read_one(self, data: Data, weights: Data = None, clusters: Data = None) -> Dataset:
        """One data set to examine a single fit with. The fit's own rows keep their weights and clusters."""
        return read_one_like(self.data, self.recipe.positive, data, weights, clusters)

    def summary(self) -> pd.DataFrame:
        """Each free parameter's estimate and standard error, in rows such as `"coupling[a, b]"`."""
        if self.data.batch_shape:
            raise ValueError(
                f"summary() describes one fit, but this is a batch of shape {tuple(self.data.batch_shape)}."
            )
        design, coupling_se, table = self.design, self._errors.coupling[0], self._estimates()
        if design.tied:
            coupling_se = coupling_se.new_zeros(design.num_couplings).index_copy(
                0, design.coupling_of_term, coupling_se
            )
        errors = design.join(coupling_se, self._errors.coefficients[0].flatten())
        table.insert(1, "se", errors.where(self.estimate.free[0], torch.nan).tolist())
        return table

    def _estimates(self) -> pd.DataFrame:
        import pandas as pd

        design, estimate = self.design, self.estimate
        names = [self._name(position) for position in range(design.size)]
        unobserved = set(self.unobserved)
        held = ["unobserved" if kind == "coupling" and owner in unobserved else "constant" for kind, owner in names]
        flags = zip(estimate.free[0].tolist(), estimate.separated[0].tolist(), held, strict=True)
        columns = {
            "estimate": design.in_raw_units(estimate.theta[0]).tolist(),
            "note": ["separated" if flagged else "" if moved else why for moved, flagged, why in flags],
        }
        return pd.DataFrame(columns, pd.Index([*map(self._label, range(design.size))], name="parameter"))

    def warned(self) -> Fit:
        """This fit, after warning the caller of what makes it doubtful."""
        if notes := doubts(self):
            warnings.warn(" ".join(notes), FitWarning, stacklevel=4)
        return self

    def __repr__(self) -> str:
        topology = self.topology
        batch = f", for each of {len(self.data.spins)} data sets" if self.data.batch_shape else ""
        lines = [
            f"Fit by {self.estimator}: {self.design.num_responses} nodes, {topology.num_terms} terms, "
            f"{self.data.describe()}{batch}."
        ]
        if self.design.tied and not batch:
            values = self.design.in_raw_units(self.estimate.theta[0]).tolist()
            lines += ["  {} of {}: {:.4f}".format(*self._name(at), value) for at, value in enumerate(values)]
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str | None:  # type: ignore[override]
        # A batch has no single table, and None makes a notebook show the text.
        return None if self.data.batch_shape else super()._repr_html_()

    def _heading(self) -> str:
        return repr(self) + "\nsummary() works out the standard errors." * (not self._has_quick_errors)

    def _shown(self) -> pd.DataFrame:
        return self.summary() if self._has_quick_errors else self._estimates()

    @property
    def _has_quick_errors(self) -> bool:
        """Whether they are known, or follow from one small sandwich."""
        is_simulated = self.design.tied and float(self.data.size) < LEAST_ROWS
        is_sandwich = self._methods[0] == "pseudo" and not (is_simulated or self.data.withheld)
        work = self.data.spins.shape[1] * self.design.size**2 * (LEAST_COPIES if self.data.is_incomplete else 1)
        is_small = self.design.size <= _MOST_SHOWN_ERRORS and work <= _MOST_SHOWN_WORK
        return "_standard_errors" in vars(self) or (is_sandwich and is_small)

    @on_demand
    def _standard_errors(self) -> tuple[Tensor, ...]:
        if self.data.withheld:
            raise ValueError(f"With missing cells, standard errors are limited to {DENSE_LIMIT} parameters.")
        return self._errors_of(self.conditionals)

    @property
    def _errors(self) -> StandardErrors:
        """Each with a first axis over the data sets. What was saved is a plain tuple."""
        return StandardErrors(*self._standard_errors)

    def _errors_of(self, shown: Conditionals) -> StandardErrors:
        errors = []
        for position, data in enumerate(self.data.each()):
            estimate = self.estimate.select(slice(position, position + 1))
            compressed = Conditionals(self.design, data).compressed()
            deviations = self.recipe.deviations(compressed, estimate, self._methods[position])
            if not data.rows.are_independent:
                deviations = deviations * design_effects(self.recipe.objective(self.design, data), estimate).sqrt()
            errors.append(standard_errors(shown, deviations))
        return StandardErrors(*map(torch.stack, zip(*errors, strict=True)))

    @cached_property
    def _methods(self) -> tuple[str, ...]:
        return tuple(each.method for each in self.finishes) or (self.recipe.method,) * len(self.data.spins)

    def _shaped(self, values: Tensor) -> Tensor:
        """From `(data sets, rows or 1, last)` to the model's batch shape and dtype."""
        values = self.data.as_result(values.reshape(*self.data.batch_shape, *values.shape[1:]))
        return values if self.data.has_fields_by_row and not self.design.lags else values[..., 0, :]

    def _slopes_of(self, coefficients: Tensor) -> Tensor:
        slopes = coefficients[:, int(self.design.has_intercept) :]
        return self.data.as_result(slopes.reshape(*self.data.batch_shape, *slopes.shape[1:]))


def estimated(recipe: Recipe, data: Dataset, repeated: Result | None = None) -> Fit:
    """Run a recipe."""
    recipe = suited(recipe, data)
    graph, is_selection = data.topology.hypergraph, isinstance(recipe, Selection)
    if data.has_row_effects:
        require_little_bias(graph.select_terms(np.arange(0)) if is_selection else graph, data)
    result = recipe.run(data, repeated)
    if data.has_row_effects:
        if is_selection:  # whose terms are known only now
            require_little_bias(result.design.graph, data)
        require_little_inflation(Conditionals(result.design, data), result.estimate.theta)
    return Fit(recipe, data, result)


def suited(recipe: Recipe, data: Dataset) -> Recipe:
    """The recipe as it runs on these data, if its method can."""
    recipe.require_family(data.family)
    if data.lags:
        require_choice("With lags, method", recipe.method, ("auto", "exact", "pseudo", "mean_field", "tap"))
        require_observed_transitions(data)
        return recipe.with_method("pseudo") if recipe.method in ("auto", "exact") else recipe
    if data.has_row_effects:
        require_choice("With row_effects, method", recipe.method, ("auto", "pseudo"))
    return recipe


def require_fit(fitted: object, name: str = "fitted") -> Fit:
    if not isinstance(fitted, Fit):
        raise TypeError(f"{name} must be the result of fit, lasso or decimate, got {type(fitted).__name__}.")
    return fitted
