"""Refuse the tables and topologies on which free offsets for the rows would bias the couplings."""

from __future__ import annotations

import math

from torch import Tensor

from pyro_ising.data.dataset import Dataset
from pyro_ising.estimation.conditionals import Conditionals
from pyro_ising.estimation.row_effects import independent_variances
from pyro_ising.families.binary import require_binary
from pyro_ising.graphs.hypergraph import Hypergraph
from pyro_ising.utils.seeding import private_seed

MOST_BIAS = 0.02
_SPARSE = 0.1  # the share of all pairs under which more columns help more than fewer terms

# Measured on chains and single pairs, whose bias is up to this many times the first-order estimate.
_INFLATION_MARGIN = 1.25
# A coupling over this is as good as separated, and its size means little.
_LARGEST_COUNTED = 1.5


def require_little_bias(graph: Hypergraph, data: Dataset) -> None:
    """Uncorrected, offsets lower a pair's coupling by about `1 / Σc`, and by far more as its nodes join most others."""
    require_binary(data.family, "row_effects")
    variances = independent_variances(data)
    totals, weights = variances.sum(-1).double(), data.weights * (variances.sum(-1) > 0.1)
    bias = float((weights.sum(-1) / (weights * totals).sum(-1)).nan_to_num(1).max())
    joined = 2 * int((graph.orders == 2).sum()) / max(graph.num_nodes * (graph.num_nodes - 1), 1)
    in_all = bias / (1 - 2 * joined) ** 2 if joined < 0.5 else math.inf
    if bias > MOST_BIAS or (in_all > MOST_BIAS and joined < _SPARSE):
        raise _too_few_columns(graph.num_nodes, in_all if joined < _SPARSE else bias)
    if in_all > MOST_BIAS:
        raise ValueError(
            f"With row_effects, the offsets can't be told from couplings on {joined:.0%} of all pairs, which could be "
            f"biased by over {MOST_BIAS}. Pass a sparser topology, or let decimate grow one."
        )


def require_little_inflation(conditionals: Conditionals, theta: Tensor) -> None:
    """Offsets also enlarge each coupling by a share of about `1 / Σc`, where c is now the variance given the rest."""
    for data, own in zip(conditionals.data.each(), theta.split(1), strict=True):
        sizes = conditionals.design.coupling(own).abs().clamp(max=_LARGEST_COUNTED)
        if not len(sizes := sizes[sizes > 0]):
            continue
        fitted, observed = conditionals.with_data(data), 1 - data.spins.isnan().double().mean()
        if data.is_incomplete:
            with private_seed():
                fitted = fitted.with_data(fitted.imputed(own, 1))
        total = observed * fitted.node_curvatures(own).sum() / data.size[0]
        if (bias := _INFLATION_MARGIN * float(sizes.mean() / total)) > MOST_BIAS:
            raise _too_few_columns(data.spins.shape[-1], bias, " with couplings this strong")


def _too_few_columns(columns: int, bias: float, kind: str = "") -> ValueError:
    return ValueError(
        f"With row_effects, {columns} columns{kind} tell each row's offset too roughly: the couplings could be biased "
        f"by {bias:.2g}, over the limit of {MOST_BIAS}. It takes about {math.ceil(columns * bias / MOST_BIAS)} such "
        "columns. If something else tells the offsets, pass it as covariates."
    )
