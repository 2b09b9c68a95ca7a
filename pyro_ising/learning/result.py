"""The result of any estimator."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pyro_ising.distribution import Ising
from pyro_ising.learning.dataset import Dataset, read_dataset
from pyro_ising.learning.estimation import Estimate, constant_nodes
from pyro_ising.learning.path import Path
from pyro_ising.learning.recipe import Recipe, Result
from pyro_ising.learning.uncertainty import standard_errors
from pyro_ising.spins import Data
from pyro_ising.topology import Label, Term
from pyro_ising.validation import preview

if TYPE_CHECKING:
    import pandas as pd


class FitWarning(UserWarning):
    """Some estimates are finite only by convention, or the optimiser didn't converge."""


def parameter_name(kind: str, owner: Hashable) -> str:
    """Such as `coupling[a, b]` or `field[a]`."""
    return f"{kind}[{', '.join(map(str, owner)) if isinstance(owner, tuple) else owner}]"


class Fit:
    """A fitted model, with its standard errors and the recipe that made it.

    For a batch of data sets, everything has the batch's leading axes. With covariates about rows, the model has
    a further batch axis over the rows.

    Attributes:
        model: The fitted `Ising`. After selection its topology holds only the kept terms.
        coding: The data's values that were read as −1 and +1.

    Example:
        >>> data = Ising(Topology.complete(3), 0.5).sample((500,))
        >>> fitted = fit(data)
        >>> fitted.converged, fitted.coupling_se.shape, list(fitted.summary().columns)
        (True, torch.Size([3]), ['estimate', 'se', 'note'])
    """

    # The solver takes gradients of its own, whatever mode the caller is in.
    @torch.inference_mode(False)
    def __init__(self, recipe: Recipe, data: Dataset, run: Callable[[Dataset], Result] | None = None) -> None:
        self.recipe, self.data, self.coding = recipe, data, data.coding
        self.design, self.estimate, self._path = (run or recipe.run)(data)
        theta = self.estimate.theta
        coupling, field = (
            self._shaped(self.design.coupling(theta)[:, None]),
            self._shaped(self.design.field(theta)),
        )
        self.model = Ising(data.topology.with_graph(self.design.graph), coupling, field)

    @cached_property
    def path(self) -> Path | None:
        """The models that `decimate` or the joint `lasso` passed through on one data set."""
        with torch.inference_mode(False):
            return self._path and self.recipe.finish_path(self._path, self.design, self.data, self.estimate.theta)

    @property
    def converged(self) -> bool | Tensor:
        """Whether the optimiser reached its tolerance: a bool, or a tensor of them for a batch."""
        converged = self.estimate.converged.view(self.data.batch_shape)
        return converged if self.data.batch_shape else bool(converged)

    @property
    def coupling_se(self) -> Tensor:
        """Standard errors shaped like `model.coupling`. After selection they take the kept terms as given."""
        return self._shaped(self._standard_errors[0][:, None]).expand_as(self.model.coupling)

    @property
    def field_se(self) -> Tensor:
        return self._shaped(self._standard_errors[1]).expand_as(self.model.field)

    @property
    def slopes(self) -> Tensor:
        """The change in the field per unit of each covariate: `(covariates, nodes)`, or `(covariates, 1)` if shared."""
        return self._slopes_of(self.design.to_raw @ self.design.field_coefficients(self.estimate.theta))

    @property
    def slopes_se(self) -> Tensor:
        return self._slopes_of(self._standard_errors[2])

    @property
    def constant(self) -> tuple[Label, ...]:
        """The nodes that never vary. They have no couplings, and the field of half a contrary observation."""
        if not (self.design.per_node and self.design.has_intercept):
            return ()
        return tuple(self.data.topology.nodes[node] for node in constant_nodes(self.data).any(0).nonzero()[:, 0])

    @property
    def separated(self) -> tuple[Term | Label, ...]:
        """The terms and nodes whose optimum is infinite. A normal prior of sd 2 keeps their estimates finite."""
        flagged = self.estimate.separated.any(0).nonzero()[:, 0].tolist()
        return tuple(dict.fromkeys(self._name(position)[1] for position in flagged))

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the estimates should know."""
        notes = []
        if self.constant:
            notes.append(
                f"Constant columns have no couplings, and a finite field by convention: {preview(self.constant)}."
            )
        if self.separated:
            notes.append(
                "Some spins are perfectly predictable (separated), so these estimates have no finite optimum and are "
                f"held by a normal prior: {preview(self.separated)}."
            )
        if not self.estimate.converged.all():
            notes.append("The optimiser did not converge.")
        return tuple(notes)

    def refit(self, data: Data, *, weights: Data = None, covariates: Data = None) -> Fit:
        """Run the same recipe, selection included, on new data or on a batch `(..., rows, nodes)` of data sets.

        After a fit to one network given as a vector, a matrix is a batch of networks. Weights `(..., rows)` are a
        batch too. Covariates carry over unless new ones are given, and weights don't.
        """
        return Fit(self.recipe, self.read(data, weights, covariates)).warned()

    def read(self, data: Data, weights: Data = None, covariates: Data = None) -> Dataset:
        """New data, read as this fit's own were."""
        own = self.data
        # Draws from the model are already spins, whatever coding the fit's own data had.
        are_spins = isinstance(data, Tensor) and bool((data == -1).any()) and self.coding[1] != -1
        dataset = read_dataset(
            data,
            own.topology,
            weights=weights,
            covariates=covariates,
            positive=None if are_spins else self.recipe.positive,
            rows_are_networks=own.is_single_network,
        )
        if covariates is not None:
            return dataset
        if own.varies_by_row and dataset.spins.shape[1] != own.spins.shape[1]:
            raise ValueError(
                f"The fit has covariates for {own.spins.shape[1]} rows, but data has {dataset.spins.shape[1]}. "
                "Pass covariates for the new rows."
            )
        return replace(dataset, covariates=own.covariates)

    def read_one(self, data: Data, weights: Data = None) -> Dataset:
        """One data set to examine a single fit with. The fit's own data keep their weights."""
        dataset, own = self.read(data, weights), self.data
        if own.batch_shape or len(dataset.spins) > 1:
            raise ValueError(
                f"This takes one fit and one data set, but the fit has batch shape {tuple(own.batch_shape)} and data "
                f"has {tuple(dataset.batch_shape)}. Loop over the batch."
            )
        is_own = weights is None and dataset.spins.shape == own.spins.shape and bool((dataset.spins == own.spins).all())
        return own if is_own else dataset

    def summary(self) -> pd.DataFrame:
        """Each free parameter's estimate and standard error, in rows such as `"coupling[a, b]"`."""
        import pandas as pd

        if self.data.batch_shape:
            raise ValueError(
                f"summary() describes one fit, but this is a batch of shape {tuple(self.data.batch_shape)}."
            )
        design, (theta, _, free, separated, _) = self.design, self.estimate
        coupling_se, _, coefficient_se = (part[0] for part in self._standard_errors)
        coupling_se = theta.new_zeros(design.num_couplings).index_copy(0, design.coupling_of_term, coupling_se)
        coefficients = design.to_raw @ design.field_coefficients(theta[0])
        names = [self._name(position) for position in range(design.size)]
        flags = zip(free[0].tolist(), separated[0].tolist(), strict=True)
        columns = {
            "estimate": torch.cat([theta[0, : design.num_couplings], coefficients.flatten()]).tolist(),
            "se": torch.cat([coupling_se, coefficient_se.flatten()]).where(free[0], torch.nan).tolist(),
            "note": ["separated" if flagged else "" if moved else "constant" for moved, flagged in flags],
        }
        return pd.DataFrame(columns, pd.Index([parameter_name(*name) for name in names], name="parameter"))

    def warned(self) -> Fit:
        """This fit, after warning the caller of its notes."""
        if self.notes:
            warnings.warn(" ".join(self.notes), FitWarning, stacklevel=3)
        return self

    def __repr__(self) -> str:
        topology, size = self.model.topology, float(self.data.size[0])
        batch = f", for each of {len(self.data.spins)} data sets" if self.data.batch_shape else ""
        lines = [
            f"Fit by {self.recipe}: {topology.num_nodes} nodes, {topology.num_terms} terms, "
            f"{size:g} observation{'s' * (size != 1)}{batch}."
        ]
        if self.design.tied and not batch:
            theta = self.estimate.theta[0]
            raw = self.design.to_raw @ self.design.field_coefficients(theta)
            values = torch.cat([theta[: self.design.num_couplings], raw.flatten()]).tolist()
            lines += ["  {} of {}: {:.4f}".format(*self._name(at), value) for at, value in enumerate(values)]
        return "\n".join([*lines, *self.notes])

    @cached_property
    def _standard_errors(self) -> tuple[Tensor, ...]:
        errors = []
        with torch.inference_mode(False):
            for position in range(len(self.data.spins)):
                one = slice(position, position + 1)
                estimate = Estimate(*(part[one] for part in self.estimate))
                errors.append(
                    standard_errors(self.design, self.recipe.deviations(self.design, self.data.select(one), estimate))
                )
        return tuple(map(torch.stack, zip(*errors, strict=True)))

    def _shaped(self, values: Tensor) -> Tensor:
        """From `(data sets, rows or 1, last)` to the model's batch shape and dtype."""
        values = values.reshape(*self.data.batch_shape, *values.shape[1:]).to(self.data.spins.dtype)
        return values if self.data.varies_by_row else values[..., 0, :]

    def _slopes_of(self, coefficients: Tensor) -> Tensor:
        slopes = coefficients[:, int(self.design.has_intercept) :]
        return slopes.reshape(*self.data.batch_shape, *slopes.shape[1:]).to(self.data.spins.dtype)

    def _name(self, position: int) -> tuple[str, Hashable]:
        design = self.design
        if position < design.num_couplings:
            if not design.tied:
                return "coupling", self.model.topology.term(position)
            order = int(design.orders[position])
            return "coupling", "all pairs" if order == 2 else f"all terms of order {order}"
        feature, node = divmod(position - design.num_couplings, design.field_shape[1])
        covariates = () if self.data.covariates is None else self.data.covariates.labels
        kinds = ["field"] * design.has_intercept + [f"slope on {label}" for label in covariates]
        return kinds[feature], self.data.topology.nodes[node] if design.per_node else "all nodes"
