"""Score a Pyro site's missing cells through completions drawn from its own model, or by summing them out."""

from __future__ import annotations

from typing import Any, ClassVar

from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.likelihoods import observed_log_likelihood
from pyro_ising.utils.devices import on_one_device
from pyro_ising.utils.tensors import with_batch_axes

_SCORED_SPINS = 2**16
_LEAST_COPIES, _MOST_COPIES = 16, 64


def draw_completions(ising: Ising, data: Tensor) -> Tensor:
    """`(copies, *batch, nodes)`. More copies cost each step of inference more, and add less noise."""
    copies = min(max(_SCORED_SPINS // data.numel(), _LEAST_COPIES), _MOST_COPIES)
    return ising.sample((copies,), given=data)


class _Incomplete(TorchDistribution):
    """Stands in for an `Ising` at a site whose data may have NaN."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector

    def __init__(self, ising: Ising) -> None:
        self._family, self._model = ising.family, (ising.topology.hypergraph, *ising.unexpanded_parameters)
        super().__init__(ising.batch_shape, ising.event_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        scores = self._scores(value).to(self._model[1].device)
        return scores + scores.new_zeros(self.batch_shape)

    def _scores(self, value: Tensor) -> Tensor:
        raise NotImplementedError


class Completed(_Incomplete):
    """The mean log pseudo-likelihood of the data's completions."""

    def __init__(self, ising: Ising, completions: Tensor) -> None:
        super().__init__(ising)
        # The copies go left of every batch axis, such as particles.
        self._completions = with_batch_axes(completions.movedim(0, -2), len(ising.batch_shape) + 1).movedim(-2, 0)

    def _scores(self, value: Tensor) -> Tensor:
        graph, *parameters = self._model
        return self._family.log_pseudolikelihood(graph, *on_one_device(*parameters, self._completions)).mean(0)


class SummedOut(_Incomplete):
    """The exact likelihood of the observed cells."""

    def _scores(self, value: Tensor) -> Tensor:
        return observed_log_likelihood(*self._model, value)
