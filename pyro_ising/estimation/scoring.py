"""The normalised log likelihood of rows, whatever method fitted the model."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_ising.data.dataset import distinct_rows
from pyro_ising.data.transitions import series_of
from pyro_ising.distributions.ising import Ising
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.families.binary import require_binary
from pyro_ising.graphs.parameters import Parameters, clamped, condition
from pyro_ising.graphs.topology import Topology
from pyro_ising.sampling.sum_range import SumRange
from pyro_ising.utils.progress import progress
from pyro_ising.utils.seeding import private_seed
from pyro_ising.utils.tensors import broadcast_batches


def log_likelihood(conditionals: Conditionals, theta: Tensor, stderr: float | None) -> Tensor:
    """Values `(..., rows)` for estimates `(..., size)` and data sets, whose batch shapes broadcast."""
    design, data = conditionals.design, conditionals.data
    require_binary(data.family, "log_likelihood")
    shape = broadcast_batches(fit=theta.shape[:-1], data=data.batch_shape)
    if data.has_row_effects:
        raise ValueError("With row_effects, each row's offset is fitted to that row, which leaves it no likelihood.")
    if design.lags:
        return _by_step(conditionals, theta, shape)
    stderr = min(max(0.01, design.graph.num_nodes / 5000), 0.1) if stderr is None else stderr
    rows, thetas = data.to("cpu"), theta.cpu().view(-1, design.size)
    tables = rows.spins[torch.arange(len(rows.spins)).view(data.batch_shape).expand(shape).flatten()]
    owners = torch.arange(len(thetas)).view(theta.shape[:-1]).expand(shape).flatten()
    conditionals, scores = conditionals.to("cpu"), tables.new_empty(tables.shape[:2])
    for position, own in enumerate(thetas):
        scores[owners == position] = _scored(
            conditionals.model(own), tables[owners == position], stderr, data.sum_range
        ).to(scores)
    return scores.view(shape if data.is_single_network else (*shape, -1)).to(data.spins.device)


def _by_step(conditionals: Conditionals, theta: Tensor, shape: torch.Size) -> Tensor:
    """Each step's given those before it, or 0 if it has none."""
    data, series = conditionals.data, series_of(conditionals.data)
    if data.is_incomplete or data.steps is None:
        raise ValueError("With lags, log_likelihood needs a series without missing cells. Score its whole stretches.")
    spins = (
        data.spins.view(*data.batch_shape, *data.spins.shape[1:])
        .expand(*shape, -1, -1)
        .reshape(-1, *data.spins.shape[1:])
    )
    fields = conditionals.predictor(spins.double()).fields(theta.expand(*shape, -1).reshape(len(spins), -1))
    scores = -data.family.loss(fields, spins[..., : fields.shape[-1]]).sum(-1)
    return scores.new_zeros(len(spins), series.spins.shape[1]).index_copy(1, data.steps[:, 0], scores).view(*shape, -1)


def _scored(model: Parameters, tables: Tensor, stderr: float, sum_range: SumRange | None) -> Tensor:
    """`log p(observed cells)` for tables `(count, rows, nodes)`. The model has one set, or one for each row."""
    if sum_range is not None:
        return torch.stack([_scored_within(model, table, sum_range) for table in tables.double()])
    count, length, _ = tables.shape
    spins = tables.transpose(0, 1).flatten(0, 1)
    is_missing, known = spins.isnan(), spins.nan_to_num().double()
    # With zeros for the missing cells, what is left of the log weight is the part that doesn't involve them.
    scores = model.log_weight(known.reshape(model.num_sets, -1, model.num_nodes)).flatten()
    first, patterns = distinct_rows(is_missing)
    groups = patterns.argsort(stable=True).split(patterns.bincount().tolist())
    with private_seed():
        for missing, rows in zip(progress(is_missing[first], "Scoring"), groups, strict=True):
            if missing.any() and not missing.all():
                given_the_rest = condition(*model.select_sets(rows // count), missing.numpy(), known[rows])
                scores[rows] += _log_partition(Parameters(*given_the_rest), stderr)
        normalised = scores.view(length, count).T - _log_partition(model, stderr)
    return torch.where(tables.isnan().all(-1), 0, normalised)


def _scored_within(model: Parameters, table: Tensor, sum_range: SumRange) -> Tensor:
    """`log p(observed cells | the sum is in the range)`."""
    scores = model.log_weight(table.nan_to_num().view(model.num_sets, -1, model.num_nodes)).flatten()
    scores = scores.where(sum_range.holds(table), -torch.inf)
    if len(rows := table.isnan().any(-1).nonzero()[:, 0]):
        own = model.select_sets(rows)
        summed = sum_range.log_partition(own._replace(field=clamped(own.field, table[rows])))
        scores[rows] = summed.where(summed > -1e29, -torch.inf) + (own.field * table[rows]).nansum(-1)
    return scores - sum_range.log_partition(model)


def _log_partition(model: Parameters, stderr: float) -> Tensor:
    topology = Topology.from_hypergraph(tuple(range(model.num_nodes)), model.graph)
    return Ising(topology, model.coupling, model.field).log_partition(stderr).value
