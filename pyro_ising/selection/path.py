"""The sequence of models that a selection passed through."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.graphs.topology import Topology
from pyro_ising.utils.display import Displayed

if TYPE_CHECKING:
    import pandas as pd


class Step(NamedTuple):
    terms: Tensor  # positions among the candidates
    coupling: Tensor  # of those terms, with a further axis if each has several
    log_pseudolikelihood: float


@dataclass(frozen=True)
class Path(Displayed):
    """The models that `decimate` or `lasso` fitted, in the order it fitted them.

    Attributes:
        candidates: The topology that the terms were chosen from.
        chosen: The step that the fit was taken from.
        penalties: For `lasso`, each step's penalty.
        criterion: For `lasso`, each step's extended BIC or held-out loss. Lower is better.

    Examples:
        >>> path = decimate(Ising(Topology.grid(1, 4), 0.5).sample((1000,))).path
        >>> path.num_terms[[0, path.chosen, -1]]
        tensor([6, 3, 0])
    """

    candidates: Topology
    steps: tuple[Step, ...]
    chosen: int
    penalties: Tensor | None = None
    criterion: Tensor | None = None
    completed: Dataset | None = None  # the imputed rows, which steps that are added later must share

    @property
    def num_terms(self) -> Tensor:
        return torch.tensor([len(step.terms) for step in self.steps], device="cpu")

    @property
    def log_pseudolikelihood(self) -> Tensor:
        return torch.tensor([step.log_pseudolikelihood for step in self.steps], dtype=torch.float64, device="cpu")

    @property
    def tilted(self) -> Tensor:
        """The log pseudo-likelihood above the straight line from the emptiest model to the fullest."""
        counts, values = self.num_terms, self.log_pseudolikelihood
        empty, full = counts.argmin(), counts.argmax()
        share = (counts - counts[empty]).double() / (counts[full] - counts[empty]).clamp(min=1)
        return values - share * values[full] - (1 - share) * values[empty]

    def coupling(self, step: int) -> Tensor:
        """Every candidate's coupling at a step, with zeros for those left out."""
        terms, coupling, _ = self.steps[step]
        return coupling.new_zeros(self.candidates.num_terms, *coupling.shape[1:]).index_copy(0, terms, coupling)

    def summary(self) -> pd.DataFrame:
        """A row for each step."""
        import pandas as pd

        columns = {"terms": self.num_terms, "log_pseudolikelihood": self.log_pseudolikelihood}
        scores = {"tilted": self.tilted} if self.penalties is None else {"penalty": self.penalties}
        columns |= scores if self.criterion is None else {**scores, "criterion": self.criterion}
        return pd.DataFrame({name: values.tolist() for name, values in columns.items()}).rename_axis("step")

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        return f"Path({len(self)} steps over {self.candidates.num_terms} candidates, chosen={self.chosen})"
