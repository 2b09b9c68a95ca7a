"""Maximum likelihood: with log Z computed exactly, or estimated from draws (Boltzmann learning)."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_ising import exact
from pyro_ising.learning.estimation import Estimate, field_scales, maximise, starting_point
from pyro_ising.learning.objective import DENSE_LIMIT, PseudoLikelihood
from pyro_ising.learning.regression import statistics_by_row
from pyro_ising.learning.solver import Penalty, Preconditioner, minimise
from pyro_ising.progress import progress
from pyro_ising.sampling.planner import Auto
from pyro_ising.sampling.sampler import Sampler

_MOST_ROUNDS = 100
_LONGEST_STEP = 1.0  # in a local field
_LEAST_EFFECTIVE_SHARE = 0.15  # of the draws, for a reweighting to be trusted
_LOST_REACH = 0.02
_MOST_SPINS = 2**26


class Likelihood:
    """`Σ_rows weight·log Z − θ·target` for a batch, where `log_z` gives a value for each parameter set."""

    def __init__(self, pseudo: PseudoLikelihood, log_z: Callable[[Tensor], Tensor], target: Tensor) -> None:
        self.pseudo, self.log_z, self.target = pseudo, log_z, target
        self.tolerance = 1e-10 * pseudo.size
        # Only the pseudo-likelihood's curvature is on offer, and L-BFGS has to learn the difference.
        self.curvature_cost = math.inf

    def normaliser(self, theta: Tensor) -> Tensor:
        return self.log_z(theta).view(len(theta), -1) @ _set_weights(self.pseudo)

    def loss(self, theta: Tensor) -> Tensor:
        return self.normaliser(theta) - (theta * self.target).sum(-1)

    def __call__(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            leaf = theta.detach().requires_grad_()
            loss = self.loss(leaf)
            (gradient,) = torch.autograd.grad(loss.sum(), leaf)
        return loss.detach(), gradient

    def preconditioner(self, theta: Tensor, ridge: Tensor, active: Tensor, exact: bool) -> Preconditioner:
        return self.pseudo.preconditioner(theta, ridge, active, self.pseudo.curvature_cost < 100)


def exact_likelihood(pseudo: PseudoLikelihood) -> Likelihood:
    exact.require_plan(pseudo.design.graph)
    return Likelihood(pseudo, lambda theta: exact.log_partition(pseudo.design.model(theta)), pseudo.statistics())


def maximise_exact(pseudo: PseudoLikelihood) -> Estimate:
    likelihood = exact_likelihood(pseudo)
    return maximise(pseudo, maximise(pseudo).theta, likelihood)


def maximise_sampled(pseudo: PseudoLikelihood) -> Estimate:
    # The first full step only gets near. Averaging three more lowers the Monte Carlo error.
    return climb(pseudo, maximise(pseudo), Auto(), _draws_for_estimate(pseudo), full_steps=4)


def climb(pseudo: PseudoLikelihood, start: Estimate, sampler: Sampler, wanted_draws: int, full_steps: int) -> Estimate:
    """Draw, reweight the draws towards the data's sufficient statistics, and repeat.

    A full step is one that the draws could be reweighted all the way for. Few draws serve until one succeeds, and
    then `full_steps` in a row with all the draws end the climb.
    """
    theta, target = start.theta, pseudo.statistics()[0]
    scales, step = field_scales(pseudo.design), torch.zeros_like(theta)
    longest, reach, has_restarted = _LONGEST_STEP, 1.0, False
    most = _affordable(pseudo, wanted_draws)
    draws = min(most, max(10 * pseudo.size, 10_000))
    settled: list[Tensor] = []
    for _ in progress(range(_MOST_ROUNDS), "Maximising the likelihood"):
        reweighted = _Reweighting(pseudo, theta[0], sampler, draws)
        current = Likelihood(pseudo, reweighted.log_z, torch.zeros_like(target))(theta)[1][0]
        # Draws from one phase can't show that a step will tip the model into another, so an overshoot shortens it.
        overshot = not settled and (step * (target - current)).sum() < 0
        longest = float((step.abs() * scales).max()) / 2 if overshot else min(1.5 * longest, _LONGEST_STEP)
        # A parameter whose rare event no draw shows would run off, but for about one imagined draw that does.
        damping = 16 * float(pseudo.data.size) / draws
        ridge = start.ridge + damping
        # Aim only part of the way while the draws can't stand in for the model there.
        reaches = [1.0, *(min(4 * reach, 0.5) / 2**halvings for halvings in range(12))]
        for reach in reaches:
            likelihood = Likelihood(pseudo, reweighted.log_z, current + reach * (target - current))
            anchored = Penalty(ridge, start.free, (1 - reach * start.separated * start.ridge / ridge) * theta)
            step = minimise(likelihood, theta, anchored, slack=1e6, iterations=50).theta - theta
            # A full step is exempt, or noise near the optimum would shorten the steps for ever.
            is_near = (step.abs() * scales).max() < (_LONGEST_STEP if reach == 1 else longest)
            if is_near and reweighted.effective_share((theta + step)[0]) > _LEAST_EFFECTIVE_SHARE:
                break
        theta = theta + step
        settled = [*settled, theta] if reach == 1 and draws == most else []
        draws = min(4 * draws, most) if reach == 1 else draws
        if len(settled) == full_steps:
            converged = torch.ones_like(start.converged)
            return start._replace(theta=torch.stack(settled[1:] or settled).mean(0), converged=converged)
        if reach < _LOST_REACH and not has_restarted:
            # Frozen draws hardly vary, and so point nowhere. Independent spins vary in every direction.
            theta, step = starting_point(pseudo.design, pseudo.data)[0], torch.zeros_like(step)
            longest, reach, has_restarted = _LONGEST_STEP, 1.0, True
    return start._replace(theta=theta, converged=torch.zeros_like(start.converged))


def fisher_information(pseudo: PseudoLikelihood, theta: Tensor, sampled: bool) -> Tensor:
    """The covariance of the sufficient statistics under the model."""
    if pseudo.size > DENSE_LIMIT:
        raise ValueError(
            f"Maximum-likelihood standard errors are limited to {DENSE_LIMIT} parameters, got {pseudo.size}. "
            'Use method="pseudo".'
        )
    if not sampled:
        hessian: Tensor = torch.autograd.functional.hessian(exact_likelihood(pseudo).normaliser, theta[None])
        return hessian[0, :, 0]
    draws = _Reweighting(pseudo, theta, Auto(), _affordable(pseudo, _draws_for_estimate(pseudo))).spins
    total = theta.new_zeros(pseudo.size, pseudo.size)
    for position, (spins, weight) in enumerate(zip(draws, _set_weights(pseudo), strict=True)):
        design = pseudo.design.with_rows(slice(position, position + 1))
        blocks = spins.tensor_split(math.ceil(len(spins) / 4096))
        for block in blocks:
            total += torch.atleast_2d(statistics_by_row(design, block.double()[None])[0].T.cov()) * weight / len(blocks)
    return total


class _Reweighting:
    """Draws at one parameter vector, which give log Z nearby up to a constant."""

    def __init__(self, pseudo: PseudoLikelihood, theta: Tensor, sampler: Sampler, total: int) -> None:
        self.design, self.theta = pseudo.design, theta
        model = self.design.model(theta)
        self.spins = sampler.draw(model, max(math.ceil(total / model.num_sets), 64))[0]
        # Tied parameters are far fewer than the terms that they would otherwise be summed over each time.
        is_compact = self.design.tied and model.num_sets == 1
        self.statistics = statistics_by_row(self.design, self.spins.double())[0] if is_compact else None

    def log_weights(self, theta: Tensor) -> Tensor:
        if self.statistics is not None:
            return (self.statistics @ (theta - self.theta))[None]
        return self.design.model(theta - self.theta).log_weight(self.spins)

    def log_z(self, theta: Tensor) -> Tensor:
        return self.log_weights(theta[0]).logsumexp(-1)

    def effective_share(self, theta: Tensor) -> float:
        return float((1 / self.log_weights(theta).softmax(-1).square().sum(-1)).mean()) / self.spins.shape[1]


def _draws_for_estimate(pseudo: PseudoLikelihood) -> int:
    return max(10 * int(pseudo.data.size), 2000)


def _affordable(pseudo: PseudoLikelihood, wanted: int) -> int:
    return min(max(wanted, 50 * pseudo.size), max(_MOST_SPINS // pseudo.design.graph.num_nodes, 10 * pseudo.size, 64))


def _set_weights(pseudo: PseudoLikelihood) -> Tensor:
    return pseudo.data.weights[0] if pseudo.data.varies_by_row else pseudo.data.size[:1]
