"""The result of `posterior`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from pyro_ising.bayes.convergence import Diagnostics
from pyro_ising.bayes.priors import Prior
from pyro_ising.data.dataset import Dataset
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.siblings import distribution_of
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.resemblance import Gap, measure_gap
from pyro_ising.estimation.separation import empty_cells
from pyro_ising.fitting.draws import ParameterDraws
from pyro_ising.fitting.fitted import FitWarning
from pyro_ising.fitting.kinetic_models import kinetic_model
from pyro_ising.fitting.notes import on_withheld_rows
from pyro_ising.graphs.topology import Label, Term
from pyro_ising.sampling.series import Dynamics
from pyro_ising.utils.arguments import preview
from pyro_ising.utils.modes import on_demand, plain_modes

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Posterior(ParameterDraws):
    """Draws of couplings and fields, one chain after another, with their diagnostics.

    Attributes:
        topology, coupling, field, slopes: Draws are along the first axis.
        method: The method that made them, never `"auto"`.
        prior: The prior on the couplings.

    Examples:
        >>> post = posterior(Ising(Topology.complete(3), 0.5).sample((500,)), draws=200)
        >>> post.converged, post.field.shape, list(post.summary().columns)
        (True, torch.Size([200, 3]), ['mean', 'sd', '2.5%', '97.5%', 'r_hat', 'ess'])
    """

    data: Dataset
    design: Design
    records: Tensor  # (chains, length, parameters), of which the draws are an even selection
    num_draws: int
    diagnostics: Diagnostics
    point: Tensor
    method: str
    prior: Prior
    prior_inclusion: float | None
    positive: Hashable
    failed_check: Gap | None = None  # by the model on the pseudo-likelihood
    is_stranded: bool = False  # whether the true likelihood was then out of reach

    @property
    def draws(self) -> Ising | Any:
        """The draws as a batch of models."""
        return self.draws_for(self.data)

    @plain_modes()
    def draws_for(self, data: Dataset) -> Ising | Any:
        """The same at these data's covariates."""
        if data.lags:
            return kinetic_model(self.conditionals.with_data(data), self._draws)
        field = data.as_result(self.conditionals.with_data(data).field(self._draws))
        coupling = self.coupling[:, None].to(field)
        parameters = (coupling, field) if data.has_fields_by_row else (coupling[:, 0], field[:, 0])
        return distribution_of(data.family)(self.topology, *parameters)

    @on_demand
    def model(self) -> Ising | Any:
        """The posterior mean. Under `SpikeAndSlab`, the median-probability model: the terms that most draws include.

        Where that model's draws wouldn't resemble the rows, it is the posterior's mode on the same terms.
        """
        coupling = self.design.coupling(self.point)
        kept = coupling.nonzero()[:, 0]
        if self.design.lags:
            return kinetic_model(self.conditionals.restricted(kept), self.point[self.design.positions(kept)])
        topology = self.topology.with_graph(self.design.restricted(kept).graph)
        return distribution_of(self.data.family)(
            topology, self.data.as_result(coupling[kept]), self._field_of(self.point)
        )

    @property
    def r_hat(self) -> Tensor:
        """Split R-hat for each row of the summary."""
        return self.diagnostics.r_hat

    @property
    def ess(self) -> Tensor:
        """The effective number of draws for each row of the summary."""
        return self.diagnostics.ess.clamp(max=self.num_draws)

    @property
    def converged(self) -> bool:
        """Whether every R-hat is at most 1.05, with at least 100 effective draws of everything in the chains."""
        return self.diagnostics.passed

    @property
    def inclusion_probability(self) -> Tensor | None:
        """`(terms,)` under `SpikeAndSlab`, and otherwise None, as are the three below."""
        return self._by_term("inclusion")

    @property
    def inclusion_se(self) -> Tensor | None:
        """The Monte Carlo error of each inclusion probability."""
        return self._by_term("inclusion_se")

    @property
    def bayes_factor(self) -> Tensor | None:
        """Posterior over prior odds of each term. If all the draws agree it is a bound, from half a contrary draw."""
        return self._by_term("bayes_factor")

    @property
    def log_bayes_factor_se(self) -> Tensor | None:
        """The Monte Carlo error of each Bayes factor's logarithm."""
        return self._by_term("log_bayes_factor_se")

    @on_demand
    def constant(self) -> tuple[Label, ...]:
        """The nodes that never vary, whose couplings the data can't tell from fields."""
        nodes = [] if self.design.tied else self.data.is_constant[0].nonzero()[:, 0].tolist()
        return tuple(self.topology.nodes[node] for node in nodes)

    @on_demand
    def separated(self) -> tuple[Term, ...]:
        """The pairs with an empty cell in their table. The data bound them on one side, and the prior on the other."""
        terms = (self.topology.term(term) for term in empty_cells(self.conditionals)[0].nonzero()[:, 0].tolist())
        constant = set(self.constant)
        return tuple(term for term in terms if constant.isdisjoint(term))

    def summary(self) -> pd.DataFrame:
        """Each free parameter's mean, spread and diagnostics, and under `SpikeAndSlab` the evidence for each term."""
        mean = self.design.in_raw_units(self._draws.mean(0))
        return self._table({"mean": mean}, {"r_hat": self.r_hat, "ess": self.ess, **self._evidence})

    def to_arviz(self) -> Any:
        """The draws as an `xarray.DataTree` in ArviZ's layout. It needs the extra `arviz`."""
        from arviz_base import from_dict

        design, by_chain = self.design, self._by_chain
        coefficients = design.field_coefficients(design.in_raw_units(by_chain)).expand(-1, -1, -1, len(self._nodes))
        intercepts, slopes = coefficients.tensor_split([int(design.has_intercept)], 2)
        variables = {"coupling": design.split(by_chain).couplings, "field": intercepts.flatten(2), "slope": slopes}
        coords = {
            "term": [name.removeprefix("coupling[")[:-1] for name in self._names[: design.num_couplings]],
            "node": self._nodes,
            "covariate": [str(label) for label in (self.data.covariates.labels if self.data.covariates else ())],
        }
        present = {name: values.numpy() for name, values in variables.items() if values.numel()}
        dims = {"coupling": ["term"], "field": ["node"], "slope": ["covariate", "node"]}
        return from_dict({"posterior": present}, coords=coords, dims=dims)

    def knowing(self, constant: tuple[Label, ...], separated: tuple[Term, ...], notes: tuple[str, ...]) -> Self:
        """This posterior, with what it would otherwise work out from its rows."""
        vars(self).update(constant=constant, separated=separated, notes=notes)
        return self

    def dynamics_for(self, data: Dataset) -> Dynamics:
        """With lags, a parameter set for each draw."""
        return self.conditionals.with_data(data).dynamics(self._draws)

    def _to_save(self, with_rows: bool) -> Self:
        return super()._to_save(with_rows).knowing(self.constant, self.separated, self.notes)

    def warned(self) -> Posterior:
        """This posterior, after warning the caller of what makes it doubtful."""
        if self._doubts:
            warnings.warn(" ".join(self._doubts), FitWarning, stacklevel=5)
        return self

    def __repr__(self) -> str:
        lines = [
            f"Posterior by the {self.method} method: {self.design.num_responses} nodes, "
            f"{self.topology.num_terms} terms, {self.data.describe()}.",
            f"{self.num_draws} draws from {len(self.records)} chains, with R-hat at most {self.r_hat.max():.3f} and "
            f"at least {self.ess.min():.0f} effective.",
        ]
        if self.prior_inclusion is not None:
            lines.append(
                f"{int(self.design.coupling(self.point).count_nonzero())} terms are more likely present than absent."
            )
        if self.separated:
            lines.append(f"These pairs are separated, so the prior bounds them: {preview(self.separated)}.")
        return "\n".join([*lines, *self.notes, *self._doubts, *on_withheld_rows(self.data, self.design)])

    @on_demand
    def notes(self) -> tuple[str, ...]:
        """What came of checking that the model's draws resemble the data."""
        return tuple(self._check_notes())

    def _check_notes(self) -> list[str]:
        if self.is_stranded:
            return []
        if self.failed_check:
            outcome = "the posterior is on the true likelihood."
            if self.method == "variational":
                outcome = 'model is the true posterior\'s mode. For draws that can be simulated, use method="laplace".'
            return [f"The pseudo-likelihood's model didn't reproduce the data ({self.failed_check}), so {outcome}"]
        gap = measure_gap(self.conditionals, self.point[None]) if self.method == "calibrated" else None
        if gap and gap.is_too_wide:
            return [f'The model doesn\'t reproduce the data: {gap}. To simulate, use method="auto".']
        return []

    @property
    def _doubts(self) -> list[str]:
        doubts = [*filter(None, [self.data.rows.doubt])]
        if not self.converged:
            names = [self._names[position] for position in self.diagnostics.failing.nonzero()[:, 0].tolist()]
            doubts.append(f"The chains have not converged for {preview(names)}. Pass a larger effort.")
        if self.is_stranded:
            doubts.append(
                f"The model doesn't reproduce the data: {self.failed_check}. The true likelihood was out of reach, "
                "so don't simulate from it. A topology with fewer terms may do."
            )
        if self.constant:
            doubts.append(f"The couplings of constant columns rest on the prior alone: {preview(self.constant)}.")
        return doubts

    @property
    def _by_chain(self) -> Tensor:
        chains, length, _ = self.records.shape
        kept = math.ceil(self.num_draws / chains)
        return self.records[:, torch.arange(kept, device=self.records.device) * length // kept]

    @property
    def _draws(self) -> Tensor:
        return self._by_chain.flatten(0, 1)[: self.num_draws]

    @property
    def _nodes(self) -> list[str]:
        return (
            [str(node) for node in (self.data.series or self.data).topology.nodes]
            if self.design.per_node
            else ["all nodes"]
        )

    @on_demand
    def _evidence(self) -> dict[str, Tensor]:
        if self.prior_inclusion is None:
            return {}
        included = (self.design.split(self.records).couplings != 0).double()
        total, share = included.shape[:2].numel(), included.mean((0, 1))
        effective = Diagnostics.of(included - (share == 1).double()).ess
        inside = share.clamp(0.5 / total, 1 - 0.5 / total)
        return {
            "inclusion": share,
            "inclusion_se": (inside * (1 - inside) / effective).sqrt(),
            "bayes_factor": inside / (1 - inside) * (1 / self.prior_inclusion - 1),
            "log_bayes_factor_se": (inside * (1 - inside) * effective).rsqrt(),
        }

    def _by_term(self, name: str) -> Tensor | None:
        return self.data.as_result(self.design.coupling(self._evidence[name])) if self._evidence else None
