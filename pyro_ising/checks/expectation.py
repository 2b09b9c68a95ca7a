"""The mean of a statistic under a model, with gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.checks.multilinear import Statistic, TableStatistic, bind
from pyro_ising.distributions.ising import Ising
from pyro_ising.families.spins import Given, read_given
from pyro_ising.graphs.polynomial import evaluate
from pyro_ising.utils.arguments import require_count
from pyro_ising.utils.tensors import broadcast_batches


def expectation(model: Ising, statistic: Statistic, given: Given = None, *, draws: int = 4096) -> Tensor:
    """`E[f(x)] = Σ_x p(x)·f(x)`, with gradients in the model's parameters and in the statistic's own.

    It is exact if the model has no more states than `draws`. Otherwise it is the mean over that many draws from the
    model's sampler, and its gradient is the score-function estimate of `E[∇f] + Cov(f, ∇ log_weight)`. Both are
    unbiased.

    Args:
        model: p.
        statistic: f, a callable from spins `(..., nodes)` to `(...)` or `(..., k)`.
        given: Spins to condition on, as in `Ising.sample`.

    References:
        Mohamed, Rosca, Figurnov and Mnih (2020). Monte Carlo gradient estimation in machine learning. Journal of
        Machine Learning Research 21. arXiv:1906.10652.

    Examples:
        >>> coupling = torch.zeros(1, requires_grad=True)
        >>> expectation(Ising(Topology.complete(2), coupling), lambda x: x.prod(-1)).backward()
        >>> coupling.grad
        tensor([1.])
    """
    if not isinstance(model, Ising):
        raise TypeError(f"model must be an Ising, such as fitted.model, got {type(model).__name__}.")
    if not callable(statistic) or isinstance(statistic, TableStatistic):
        raise TypeError(f"statistic must be a callable on single rows of spins, got {statistic!r}.")
    size = model.topology.num_nodes
    fixed = read_given({} if given is None else given, model.topology, model.field)
    coupling, field = model.to(fixed.device).unexpanded_parameters
    fixed = torch.where(fixed.isnan(), field.detach().sign() * field.isinf(), fixed)
    shape = broadcast_batches(distribution=model.batch_shape, given=fixed.shape[:-1])
    is_exact = size < require_count("draws", draws, minimum=2).bit_length()
    if is_exact:
        states = torch.cartesian_prod(*[field.new_tensor([-1, 1])] * size)
        spins = states.view(-1, *[1] * len(shape), size)
    else:
        spins = model.sample((draws,), given)
    log_weight = evaluate(model.topology.hypergraph, coupling, field.where(~field.isinf(), 0), spins)
    spins = spins.expand(-1, *shape, -1)
    values = torch.as_tensor(bind(statistic, model)(spins))
    if values.shape[: spins.dim() - 1] != spins.shape[:-1]:
        raise ValueError(
            f"statistic must keep the leading axes of spins {tuple(spins.shape)}, as x.sum(-1) does, "
            f"but gave shape {tuple(values.shape)}."
        )
    values = values.to(torch.promote_types(values.dtype, field.dtype))

    def weighted_mean(log_weight: Tensor, values: Tensor) -> Tensor:
        return (log_weight.softmax(0)[(..., *[None] * (values.dim() - log_weight.dim()))] * values).sum(0)

    if is_exact:
        return weighted_mean(log_weight.where((spins * fixed >= 0).all(-1), -torch.inf), values)
    # The weights are equal, so the second part is zero. It carries the gradient.
    mean = values.mean(0)
    return mean + weighted_mean(log_weight - log_weight.detach(), values - mean) * draws / (draws - 1)
