"""`load`, and what a saved file holds for each kind of object.

The names of the kinds and of their records' entries are the format. If a class or an attribute is renamed, map the old
name to it here. A new entry needs a default, for the files that lack it.
"""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_ising.bayes import priors
from pyro_ising.bayes.convergence import Diagnostics
from pyro_ising.bayes.posterior_draws import Posterior
from pyro_ising.checks.goodness import GoodnessOfFit
from pyro_ising.checks.predictive import PredictiveCheck
from pyro_ising.data.dataset import Covariates, Dataset, Withheld
from pyro_ising.data.rows import RowOptions, Rows
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.kinetic import KineticIsing
from pyro_ising.distributions.outcomes import Draws
from pyro_ising.estimation.design import Design
from pyro_ising.estimation.estimate import Estimate
from pyro_ising.estimation.finishing import Finish
from pyro_ising.estimation.resemblance import Gap
from pyro_ising.families.binary import Binary
from pyro_ising.fitting.all_terms import AllTerms
from pyro_ising.fitting.bootstrapping import Bootstrap
from pyro_ising.fitting.comparison import Comparison
from pyro_ising.fitting.decimate import Decimation
from pyro_ising.fitting.fitted import Findings, Fit
from pyro_ising.fitting.interactions import InteractionSearch
from pyro_ising.fitting.lasso import JointLasso, NodewiseLasso
from pyro_ising.fitting.recipe import Recipe, Result
from pyro_ising.fitting.recovery import Recovery
from pyro_ising.graphs.hypergraph import Hypergraph, offsets_of
from pyro_ising.graphs.lags import lagged_topology
from pyro_ising.graphs.topology import Topology
from pyro_ising.nn.module import IsingModule
from pyro_ising.sampling.glauber import Glauber, Persistent
from pyro_ising.sampling.planner import Auto
from pyro_ising.sampling.sampler import Report
from pyro_ising.selection.path import Path, Step
from pyro_ising.utils import archive
from pyro_ising.utils.modes import plain_modes


def load(path: archive.FilePath) -> Any:
    """Open what a model's or a result's `save` wrote, on the CPU. No code in the file can run.

    Raises:
        ValueError: If the file is damaged, of another kind, or from a later release.

    Examples:
        >>> import pathlib, tempfile
        >>> fitted = fit(Ising(Topology.complete(3), 0.5).sample((500,)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fitted.save(pathlib.Path(folder, "network.ising"))
        ...     load(pathlib.Path(folder, "network.ising")).summary().equals(fitted.summary())
        True
    """
    with plain_modes():
        return archive.read(path)


def _kind(name: str, cls: type, entries: str, build: Callable[..., Any] | None = None, **getters: Any) -> None:
    """Register a class whose record holds these attributes, and what the `getters` read."""

    def to_record(value: Any) -> dict[str, Any]:
        return {key: getattr(value, key) for key in entries.split()} | {key: get(value) for key, get in getters.items()}

    archive.KINDS[cls] = archive.Kind(name, to_record, build or cls)


def _require(condition: object, fault: str) -> None:
    """Compiled loops don't check their indices, so sizes that reach them are checked here."""
    if not condition:
        raise ValueError(fault)


def _graph(num_nodes: int, orders: Tensor, members: Tensor) -> Hypergraph:
    _require(orders.dim() == members.dim() == 1 and orders.dtype == members.dtype == torch.long, "terms aren't lists")
    _require(((orders >= 2) & (orders <= len(members))).all() and orders.sum() == len(members), "terms are cut short")
    _require(((members >= 0) & (members < num_nodes)).all(), "a term has a node that doesn't exist")
    graph = Hypergraph(num_nodes, offsets_of(orders.numpy()), members.numpy())
    Topology(num_nodes, []).with_graph(graph).reject_repeats()
    return graph


def _topology(labels: tuple[Any, ...] | None, graph: Hypergraph) -> Topology:
    nodes = Topology(graph.num_nodes if labels is None else labels, [])
    _require(nodes.num_nodes == graph.num_nodes, "the labels aren't those of the nodes")
    return nodes.with_graph(graph)


def _labels(topology: Topology) -> tuple[Any, ...] | None:
    is_numbered = all(type(label) is int and label == position for position, label in enumerate(topology.nodes))
    return None if is_numbered else topology.nodes


def _persistent(chains: int, sweeps: int, spins: Tensor | None) -> Persistent:
    sampler = Persistent(chains, sweeps)
    _require(spins is None or (spins.dim() == 3 and spins.dtype == torch.int8), "the chains aren't spins")
    sampler.spins = spins
    return sampler


def _ising(
    topology: Topology, parameters: tuple[Tensor, Tensor], batch_shape: tuple[int, ...], **options: Any
) -> Ising:
    return Ising(topology, *parameters, **options, validate_args=True).expand(batch_shape)


def _table(topology: Topology, spins: Tensor, weights: Tensor, batch_shape: tuple[int, ...], **rest: Any) -> Dataset:
    sets, rows, nodes = spins.shape
    _require(nodes == topology.num_nodes and weights.shape in ((1, rows), (sets, rows)), "the table is cut short")
    data = Dataset(topology, spins, weights, batch_shape=torch.Size(batch_shape), **rest)
    _require((data.family.contains(spins) | spins.isnan()).all(), "the table's cells aren't spins")
    per_row = data.rows.index, data.rows.times, data.rows.clusters
    _require(all(part is None or len(part) == rows for part in per_row), "the rows' labels are cut short")
    _require(len(data.by_set) in (0, sets), "the tables' design effects are cut short")
    if data.series is not None:
        steps, (_, length, width) = data.steps, data.series.spins.shape
        is_whole = steps is not None and steps.shape == (rows, data.lags + 1) and nodes == width * (data.lags + 1)
        _require(is_whole and steps is not None and ((steps >= 0) & (steps < length)).all(), "the series is cut short")
    return data


def _rows(index: tuple[Any, ...] | Tensor | None, **rest: Any) -> Rows:
    import pandas as pd

    return Rows(
        None if index is None else pd.Index(index.numpy() if isinstance(index, Tensor) else list(index)), **rest
    )


def _index_labels(rows: Rows) -> list[Any] | Tensor | None:
    """Labels that a file can't hold, such as periods, are kept as text."""
    if rows.index is None:
        return None
    if rows.index.dtype == np.int64:
        return torch.tensor(rows.index.to_numpy())
    labels: list[Any] = rows.index.tolist()
    return labels if archive.can_hold(labels) else [str(label) for label in labels]


def _require_parameters(design: Design, data: Dataset, theta: Tensor) -> None:
    is_whole = design.graph.num_nodes == data.topology.num_nodes and theta.shape[-1] == design.size
    _require(is_whole and design.lags == data.lags, "the parameters aren't those of the terms and nodes")
    if design.lags:
        lagged_topology(data.topology.with_graph(design.graph), design.lags)  # which checks each term's target


def _fit(recipe: Recipe, data: Dataset, findings: Findings, is_exact: bool, **result: Any) -> Fit:
    _require_parameters(result["design"], data, result["estimate"].theta)
    return Fit.restored(recipe, data, Result(**result), findings, is_exact)


def _posterior(constant: tuple[Any, ...], separated: tuple[Any, ...], notes: tuple[str, ...], **rest: Any) -> Posterior:
    _require_parameters(rest["design"], rest["data"], rest["point"])
    return Posterior(**rest).knowing(constant, separated, notes)


def _check_kind(name: str, cls: type, entries: str) -> None:
    def build(interpolates: bool, **record: Any) -> object:
        check = cls(**record)
        vars(check).update(_interpolates=interpolates)
        return check

    _kind(name, cls, entries, build, interpolates=lambda check: check._interpolates)


def _timestamp(text: str) -> datetime.datetime:
    import pandas as pd

    return pd.Timestamp(text)


_kind("date", datetime.date, "", lambda text: datetime.date.fromisoformat(text), text=datetime.date.isoformat)
_kind("time", datetime.datetime, "", _timestamp, text=lambda time: time.isoformat())
archive.KINDS[np.datetime64] = archive.Kind("time", lambda time: {"text": str(time)}, _timestamp)
_kind("set", frozenset, "", lambda members: frozenset(members), members=tuple)

_kind(
    "terms",
    Hypergraph,
    "num_nodes",
    _graph,
    orders=lambda graph: torch.from_numpy(graph.orders.astype(np.int64)),
    members=lambda graph: graph.tensors[1].long(),
)
_kind("topology", Topology, "", _topology, labels=_labels, graph=lambda topology: topology.hypergraph)
_kind("default sampler", Auto, "effort exact tolerance")
_kind("glauber", Glauber, "sweeps")
_kind("persistent chains", Persistent, "chains sweeps spins", _persistent)
_kind(
    "ising",
    Ising,
    "topology batch_shape sampler",
    _ising,
    parameters=lambda ising: ising.unexpanded_parameters,
    likelihood=lambda ising: None if ising.has_default_likelihood else ising.likelihood,
)
_kind(
    "kinetic ising",
    KineticIsing,
    "topology batch_shape steps lags drive start",
    lambda topology, parameters, batch_shape, **rest: KineticIsing(topology, *parameters, **rest).expand(batch_shape),
    parameters=lambda kinetic: kinetic.unexpanded_parameters,
)
_kind("module", IsingModule, "", IsingModule.from_state_dict, state=lambda module: module.state_dict())
_kind("report", Report, "method guarantee reason sets")
_kind("draws", Draws, "spins reports")

_kind("binary family", Binary, "")
_kind("covariates", Covariates, "values labels moments")
_kind("withheld rows", Withheld, "description is_weighted has_covariates has_clusters num_rows")
_kind("row options", RowOptions, "serial counts missing min_sum max_sum row_effects lags")
_kind("rows", Rows, "times clusters are_counts block_length doubt", _rows, index=_index_labels)
_kind(
    "table",
    Dataset,
    "topology spins weights covariates batch_shape coding is_single_network empty_rows "
    "withheld family options rows design_effect by_set series steps has_unlisted_pairs",
    _table,
)
# Some files also hold the features, which follow from the table.
_kind("design", Design, "graph tied has_intercept per_node to_raw lags", lambda features=None, **rest: Design(**rest))
_kind("estimate", Estimate, "theta ridge free separated converged")
_kind("gap", Gap, "size tolerance summary")
_kind("finish", Finish, "method gap restored")
_kind("all terms", AllTerms, "field positive method tied blocks")
_kind("decimation", Decimation, "field positive method rule")
_kind("joint lasso", JointLasso, "field positive gamma folds penalty")
_kind("node-wise lasso", NodewiseLasso, "field positive gamma rule")
_kind("interaction search", InteractionSearch, "field positive method base order")
_kind("step", Step, "terms coupling log_pseudolikelihood")
_kind("path", Path, "candidates steps chosen penalties criterion")
_kind("findings", Findings, "standard_errors constant unobserved notes")
_kind(
    "fit",
    Fit,
    "recipe data design estimate path finishes findings",
    _fit,
    is_exact=lambda fitted: fitted.has_exact_model,
)
_kind("bootstrap", Bootstrap, "data design theta estimator parametric separated converged")
_kind("comparison", Comparison, "first second topology coupling null")
_kind("recovery", Recovery, "false missed coupling_error")

_kind("beta", torch.distributions.Beta, "concentration1 concentration0")
_kind("normal prior", priors.Normal, "scale")
_kind("laplace prior", priors.Laplace, "scale")
_kind("horseshoe prior", priors.Horseshoe, "scale expected_edges")
_kind("spike-and-slab prior", priors.SpikeAndSlab, "scale inclusion expected_edges")
_kind("diagnostics", Diagnostics, "r_hat ess")
_kind(
    "posterior",
    Posterior,
    "data design records num_draws diagnostics point method prior prior_inclusion positive failed_check is_stranded "
    "constant separated notes",
    _posterior,
)

_check_kind("goodness of fit", GoodnessOfFit, "observed null calibrated names coding states held_rows")
_check_kind("predictive check", PredictiveCheck, "observed replicated names coding")
