"""What missing cells cost an estimate, by Louis's identity: the information that they would have carried.

With s a row's score and T its sufficient statistics, averaging over the missing cells takes `Cov(s, T | observed)`
from the curvature and `Cov(s, s | observed)` from the scores' covariance.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pyro_ising.data.imputation import RowsToImpute, copies_for, impute
from pyro_ising.estimation.cells import add_curvature
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.covariance import inverse_information, sandwich
from pyro_ising.estimation.estimate import Estimate
from pyro_ising.estimation.gaps import gap_moments
from pyro_ising.estimation.louis import LostMoments, less_lost
from pyro_ising.estimation.preconditioners import factor

_VALUES_PER_PASS = 2**22


def observed_information(conditionals: Conditionals, theta: Tensor, information: Tensor) -> Tensor:
    """The Fisher information of one data set's observed cells, given that of complete rows."""
    lost = LostMoments(conditionals.size, information, with_covariance=False)
    for completed, _ in _completions(conditionals, theta):
        # The likelihood's score is the statistics less a constant.
        statistics = completed.statistics_by_row(completed.data.spins)
        lost.add(statistics, statistics, completed.data.weights[0])
    return less_lost(information + _jitter(information), lost.curvature)


def incomplete_sandwich(conditionals: Conditionals, estimate: Estimate, complete: Tensor | None = None) -> Tensor:
    """`covariance.sandwich` for one data set with missing cells.

    With too few rows for their scores to tell, `complete` gives the deviations of a fit without missing cells.
    """
    size = conditionals.size
    if size > DENSE_LIMIT:
        raise ValueError(
            f"With missing cells, standard errors are limited to {DENSE_LIMIT} parameters, got {size}. "
            "Select terms first, or use bootstrap."
        )
    theta, free = estimate.theta, estimate.free[0]
    if conditionals.design.lags:
        information = observed_curvature(conditionals, theta, 0 * estimate.ridge[0])
        return inverse_information(information, estimate.ridge, estimate.free)
    curvature, covariance = _whole_rows(conditionals).moments(theta)
    lost = LostMoments(size, theta, with_covariance=complete is not None)
    for completed, noise in _completions(conditionals, theta):
        scores, weights = _add_moments(completed, theta, curvature, lost), completed.data.weights[0]
        # These means have the noise that the estimate has from a row that counts once, so it is left in.
        means = scores.mean(0) * weights.sqrt()[:, None].to(scores)
        covariance += means.T @ means
        if (differs := noise != 1).any():
            spread = (scores - scores.mean(0))[:, differs]
            excess = (weights * (noise - 1))[differs, None].to(scores) / (len(scores) * (len(scores) - 1))
            covariance += (spread * excess).flatten(0, 1).T @ spread.flatten(0, 1)
    if complete is not None:
        covariance = curvature @ complete.T @ complete @ curvature
        covariance = less_lost(covariance + _jitter(covariance), lost.covariance)
    among, ridge = (free.nonzero(), free.nonzero()[:, 0]), torch.diag(estimate.ridge[0, free])
    bread = less_lost(curvature[among] + ridge + _jitter(curvature[among]), lost.curvature[among])
    root = factor(covariance[among][None], ridge.diagonal()[None], free[free][None])[0]
    deviations = theta.new_zeros(len(root), size)
    deviations[:, free] = torch.linalg.solve(bread, root).T
    return deviations


def cost_of_missing_cells(observed: Conditionals, completed: Conditionals, estimate: Estimate) -> Tensor:
    """Each parameter's variance, over what it would be if the imputed cells had been seen."""
    ratios = incomplete_sandwich(observed, estimate).norm(dim=0) / sandwich(completed, estimate).norm(dim=0)
    return ratios.square().nan_to_num(1).clamp(min=1)  # type: ignore[no-any-return]


def observed_curvature(conditionals: Conditionals, theta: Tensor, ridge: Tensor) -> Tensor:
    """The pseudo-likelihood's curvature that one data set's observed cells account for, with the ridge. Symmetric."""
    if conditionals.design.lags:
        curvature, missed = gap_moments(conditionals, theta)
        return less_lost(curvature + torch.diag(ridge) + _jitter(curvature), missed)
    curvature = _whole_rows(conditionals).curvature(theta)[0]
    lost = LostMoments(conditionals.size, theta, with_covariance=False)
    for completed, _ in _completions(conditionals, theta):
        _add_moments(completed, theta, curvature, lost)
    return less_lost(curvature + torch.diag(ridge) + _jitter(curvature), (lost.curvature + lost.curvature.T) / 2)


def _whole_rows(conditionals: Conditionals) -> Conditionals:
    data = conditionals.data
    weights = data.weights * ~data.spins.isnan().any(-1)
    return conditionals.with_data(replace(data, spins=data.spins.nan_to_num(data.filler), weights=weights))


def _add_moments(completed: Conditionals, theta: Tensor, curvature: Tensor, lost: LostMoments) -> Tensor:
    """Add what a batch of completions gives to the curvature and to its loss. Returns their rows' scores."""
    spins = completed.data.spins
    scores = torch.cat(list(completed.scores(theta.expand(len(spins), -1))), 1)
    lost.add(scores, completed.statistics_by_row(spins), completed.data.weights[0])
    add_curvature(completed.with_data(completed.data.pooled()).cells(theta), curvature[None])
    return scores


def _completions(conditionals: Conditionals, theta: Tensor) -> Iterator[tuple[Conditionals, Tensor]]:
    """For some incomplete rows at a time, a batch of their completions in float32, and `RowsToImpute.noise`."""
    parted = RowsToImpute.of(conditionals.data)
    rows, noise = parted.rows.with_tables(parted.rows.spins.float()), parted.noise
    drawn = impute(conditionals.with_data(rows).model(theta[0]), rows, copies_for(rows))
    copies, count, nodes = drawn.spins.shape
    for part in torch.arange(count).split(max(_VALUES_PER_PASS // (copies * max(conditionals.size, nodes)), 1)):
        chosen = drawn.select_rows(part)
        completed = conditionals.with_data(chosen.with_tables(chosen.spins.contiguous()))
        yield completed.with_dtype(torch.float32), noise[part]


def _jitter(matrix: Tensor) -> Tensor:
    """Enough to make a matrix that was summed in float32 positive definite."""
    return torch.diag(1e-5 * matrix.diagonal() + 1e-9)
