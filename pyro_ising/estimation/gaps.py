"""Missing cells in a series, where each belongs to several transitions, so that rows can't be completed one by one.

Stochastic EM keeps a few completions of the whole series, and alternates Gibbs sweeps over them with steps on their
mean loss.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_ising.data.dataset import Source
from pyro_ising.data.imputation import copies_for
from pyro_ising.data.transitions import imputed_series, series_of, with_series
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.louis import LostMoments
from pyro_ising.estimation.solver import Penalty, minimise
from pyro_ising.utils.progress import progress

_MOST_COPIES, _MOST_ROUNDS, _SWEEPS = 32, 200, 2
_SETTLED_ROUNDS = 3
# Scores further apart than a block are taken as independent given the observed cells.
_BLOCK_STEPS = 32
_BLOCKS_PER_PARAMETER, _MOST_SCORED_COPIES, _VALUES_PER_PASS = 50, 512, 2**23


def pooled_completions(conditionals: Conditionals, tables: Tensor) -> Conditionals:
    """The complete transitions, and each other one from each of these completed series, with a share of its weight."""
    data = conditionals.data
    lacks = data.spins[0].isnan().any(-1)
    whole, others = (~lacks).nonzero()[:, 0], lacks.nonzero()[:, 0]
    drawn = with_series(data.select_rows(others), tables).spins.flatten(0, 1)
    weights = torch.cat([data.weights[:, whole], data.weights[:, others].repeat(1, len(tables)) / len(tables)], 1)
    rows = data.select_rows(torch.cat([whole, others.repeat(len(tables))]))
    source = Source(data, int(conditionals.design.graph.orders.max(initial=1)))
    return conditionals.with_data(
        replace(rows, spins=torch.cat([data.spins[0, whole], drawn])[None], weights=weights, source=source)
    )


def stochastic_em(conditionals: Conditionals, theta: Tensor, penalty: Penalty) -> tuple[Conditionals, Tensor, bool]:
    """The last completions, the estimate, and whether it settled."""
    series = series_of(conditionals.data)
    copies = min(copies_for(series), _MOST_COPIES)
    tables, previous, turns = imputed_series(conditionals.dynamics(theta), series, copies, None, 4 * _SWEEPS), None, 0
    for _ in progress(range(_MOST_ROUNDS), "Imputing"):
        completed = pooled_completions(conditionals, tables)
        gradient = completed(theta).gradient + penalty.ridge * theta
        step = minimise(completed, theta, penalty, iterations=3).theta - theta
        theta = theta + step
        # On the way to the estimate, steps go the way of the last one. Around it they turn back.
        turns += previous is not None and bool((previous * gradient).sum() >= 0)
        if turns == _SETTLED_ROUNDS:
            break
        tables, previous = imputed_series(conditionals.dynamics(theta), series, copies, tables, _SWEEPS), step
    return completed, theta, turns == _SETTLED_ROUNDS


class GapMoments(NamedTuple):
    """Each `(size, size)`."""

    curvature: Tensor  # of complete transitions
    lost: Tensor  # `Cov(score | observed)`, which Louis's identity takes from it


def gap_moments(conditionals: Conditionals, theta: Tensor) -> GapMoments:
    data, series, size = conditionals.data, series_of(conditionals.data), conditionals.size
    model, copies = conditionals.dynamics(theta), min(copies_for(series), _MOST_COPIES)
    tables = imputed_series(model, series, copies)
    curvature = pooled_completions(conditionals, tables).curvature(theta)[0]
    others = (data.spins[0].isnan().any(-1) & (data.weights[0] > 0)).nonzero()[:, 0]
    blocks = (others // _BLOCK_STEPS).unique(return_inverse=True)[1]
    count = len(blocks.unique())
    rounds = math.ceil(min(_BLOCKS_PER_PARAMETER * size / max(count, 1), _MOST_SCORED_COPIES) / copies)
    # Sampling weights and counts scale a transition's score, and its information once.
    roots, lost = data.weights[0, others, None].sqrt().float(), LostMoments(size, theta, with_covariance=False)
    per_pass = max(_VALUES_PER_PASS // (copies * _BLOCK_STEPS * size), 1)
    for _ in range(rounds):
        for first in range(0, count, per_pass):
            is_in = (blocks >= first) & (blocks < first + per_pass)
            rows = conditionals.with_data(with_series(data.select_rows(others[is_in]), tables)).with_dtype(
                torch.float32
            )
            scores = torch.cat(list(rows.scores(theta.expand(copies, -1))), 1) * roots[is_in]
            sums = scores.new_zeros(copies, min(per_pass, count - first), size).index_add_(
                1, blocks[is_in] - first, scores
            )
            lost.add(sums, sums, theta.new_full(sums.shape[1:2], 1 / rounds))
        tables = imputed_series(model, series, copies, tables, 2 * _SWEEPS)
    return GapMoments(curvature, lost.curvature)
