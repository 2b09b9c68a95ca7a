"""How well a fit recovers a known model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.fitting.fitted import Fit
from pyro_ising.graphs.topology import Label, Term
from pyro_ising.utils.arguments import preview
from pyro_ising.utils.display import Displayed
from pyro_ising.utils.modes import plain_modes

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Recovery(Displayed):
    """The outcome of `recovery`.

    Attributes:
        false: The estimate's terms that the truth lacks.
        missed: The truth's terms that the estimate lacks.
        coupling_error: `sqrt(Σ_t (estimate_t − truth_t)² / Σ_t truth_t²)`, over the couplings.

    Examples:
        >>> found = recovery(Ising(Topology.complete(3), 0.5), Ising(Topology.grid(1, 3), 0.5))
        >>> found.false, found.errors
        (((0, 2),), 1)
    """

    false: tuple[Term, ...]
    missed: tuple[Term, ...]
    coupling_error: float

    @property
    def errors(self) -> int:
        return len(self.false) + len(self.missed)

    def summary(self) -> pd.DataFrame:
        """A row for each false or missed term."""
        import pandas as pd

        rows = [(term, "false") for term in self.false] + [(term, "missed") for term in self.missed]
        return pd.DataFrame(rows, columns=["term", "error"])

    def _heading(self) -> str:
        return f"{len(self.false)} false and {len(self.missed)} missed terms; coupling error {self.coupling_error:.3g}."


def recovery(estimate: Fit | Ising, truth: Ising) -> Recovery:
    """Compare two models' terms, by label and in any order. A term with a coupling of zero counts as absent.

    Examples:
        >>> recovery(Ising(Topology(3, [(1, 0), (0, 2)]), 1.0), Ising(Topology(3, [(0, 1)]), 1.0))
        Recovery(false=((0, 2),), missed=(), coupling_error=1.0)
    """
    model = estimate.model if isinstance(estimate, Fit) else estimate
    found, true = _terms_of(model, truth), _terms_of(truth, model)
    absent = (), 0.0
    squared_error = sum((found.get(key, absent)[1] - true.get(key, absent)[1]) ** 2 for key in found | true)
    size = sum(coupling**2 for _, coupling in true.values())
    return Recovery(
        tuple(term for key, (term, _) in found.items() if key not in true),
        tuple(term for key, (term, _) in true.items() if key not in found),
        math.sqrt(squared_error / size) if size else math.inf if squared_error else 0.0,
    )


@plain_modes()
def roc(fitted: Fit, truth: Ising) -> pd.DataFrame:
    """The shares of true and of absent candidates that are kept, from the fewest terms to the most.

    There is a point for each model on the fit's path. A fit without a path is cut at each size of coupling.

    Examples:
        >>> truth = Ising(Topology.grid(1, 4), 0.5)
        >>> roc(fit(truth.sample((1000,))), truth).iloc[3].tolist()
        [3.0, 0.0, 1.0]
    """
    import pandas as pd

    candidates = fitted.path.candidates if fitted.path else fitted.model.topology
    true = _terms_of(truth, fitted.model)
    is_true = torch.tensor([frozenset(term) in true for term in candidates.terms])
    if fitted.path:
        counts, hits = (
            fitted.path.num_terms,
            torch.stack([is_true[step.terms.cpu()].sum() for step in fitted.path.steps]),
        )
    else:
        ranking = shared_coupling(fitted.model).cpu().abs().argsort(descending=True)
        counts, hits = torch.arange(len(ranking) + 1), torch.nn.functional.pad(is_true[ranking].cumsum(0), (1, 0))
    absent = int((~is_true).sum())
    if fitted.data.has_unlisted_pairs:
        absent = math.comb(candidates.num_nodes, 2) - sum(len(term) == 2 for term in true)
    columns = {
        "terms": counts,
        "false_positive_rate": (counts - hits) / max(absent, 1),
        "true_positive_rate": hits / max(len(true), 1),
    }
    return pd.DataFrame({name: values.tolist() for name, values in columns.items()}).sort_values(
        "terms", ignore_index=True
    )


def shared_coupling(model: Ising) -> Tensor:
    """The couplings of a model whose fields alone may differ along its batch, as with covariates."""
    rows = model.coupling.reshape(model.batch_shape.numel(), model.topology.num_terms)
    if not (rows == rows[:1]).all():
        raise ValueError(f"This takes single models, but one has a batch {tuple(model.batch_shape)} of couplings.")
    return rows[0]


def _terms_of(model: Ising, other: Ising) -> dict[frozenset[Label], tuple[Term, float]]:
    # Kinetic models may differ in their lags.
    own, others = (each.nodes if isinstance(each, KineticIsing) else each.topology.nodes for each in (model, other))
    if strays := list(set(own) ^ set(others)):
        raise ValueError(f"The estimate and the truth must have the same nodes, but only one has {preview(strays)}.")
    pairs = zip(model.topology.terms, shared_coupling(model).tolist(), strict=True)
    return {frozenset(term): (term, coupling) for term, coupling in pairs if coupling}
