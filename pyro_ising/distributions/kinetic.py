"""The kinetic Ising model as a Pyro distribution over series: shapes, labels and Pyro's contract."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

from pyro_ising.distributions.batching import Batch
from pyro_ising.distributions.coupled import Coupled, expand_to
from pyro_ising.distributions.lag_matrices import in_node_order, read_lag_matrices
from pyro_ising.distributions.outcomes import Draws
from pyro_ising.families.binary import BINARY, checked_spins
from pyro_ising.families.family import Family
from pyro_ising.families.spins import as_spins
from pyro_ising.graphs.columns import Data
from pyro_ising.graphs.lags import arrow_label, lagged_topology, lags_of, present_nodes
from pyro_ising.graphs.topology import Topology, TopologyLike
from pyro_ising.sampling import steady
from pyro_ising.sampling.sampler import Report
from pyro_ising.sampling.series import Dynamics
from pyro_ising.sampling.step_law import lag_matrix, log_transitions
from pyro_ising.sampling.traceable import under_transform
from pyro_ising.utils.archive import Saveable
from pyro_ising.utils.arguments import require_count
from pyro_ising.utils.devices import common_device, on_one_device
from pyro_ising.utils.modes import plain_modes
from pyro_ising.utils.tensors import (
    Values,
    as_real_tensors,
    broadcast_batches,
    holds,
    require_width,
    shape_of,
    with_last_axis,
)
from pyro_ising.utils.threads import protect_forked_children

MAX_DRAWN_SPINS = 2**32

_SIMULATED_SPINS, _LEAST_TRANSITIONS = 2**25, 4096


class _SpinSeries(constraints.Constraint):
    """Tables of −1 and +1."""

    is_discrete = True
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return BINARY.contains(value).all(-1).all(-1)


@biject_to.register(_SpinSeries)  # type: ignore[untyped-decorator]
@transform_to.register(_SpinSeries)  # type: ignore[untyped-decorator]
def _refuse_continuous_latent(_: _SpinSeries) -> NoReturn:
    raise ValueError(
        "A KineticIsing site is latent, but NUTS and the autoguides can't move discrete spins. If the series is data, "
        "pass it as obs=. To simulate from the model, use pyro.infer.Predictive."
    )


class EntropyProduction(Tensor):
    """A tensor of nats a step, whose attribute `stderr` is its standard error: 0 where it is exact."""

    stderr: Tensor

    # Anything computed from it is a plain tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(value: Tensor, stderr: Tensor) -> EntropyProduction:
        rate = value.as_subclass(EntropyProduction)
        rate.stderr = stderr
        return rate

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        error = f"standard error {float(self.stderr.max()):.2g}" if self.stderr.any() else "exact"
        return f"{self.as_subclass(Tensor)!r} ({'at most ' * (self.numel() > 1 and error != 'exact')}{error})"

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __deepcopy__(self, memo: dict[int, object]) -> EntropyProduction:
        return EntropyProduction.of(self.clone(), self.stderr.clone())


class KineticIsing(Coupled, Saveable):
    """Series `x` of ±1, of shape `(steps, nodes)`, in which all the spins of a step are drawn at once from the past.

    `p(x[t, v] | past) = exp(x[t, v]·H[t, v]) / (2·cosh H[t, v])`, with the local field
    `H[t, v] = field[v] + drive[t, v] + Σ_k coupling[k]·Π_{(u, l) ∈ sources of k} x[t − l, u]` over the terms k whose
    target is v.

    `log_prob` is the true likelihood of a series given its first `lags` steps, so MCMC, mixtures and model comparison
    need no correction. The batch rules are those of `Ising`.

    Args:
        topology: A networkx `DiGraph`, whose edges run from source to target, or a `Topology` or graph, whose terms act
            on each of their nodes. Both are repeated at each lag, and get every self-coupling. Or a `Topology` on the
            labels `(node, lag)`, in which each term has one node at lag 0, its target. The attribute `topology` is
            always of the last kind, and its `terms` give the order of the couplings.
        coupling: The weight of each term, `(..., terms)`.
        field: The weight of each node, `(..., nodes)`. An infinite one fixes the spin.
        steps: The length of a draw, its first `lags` steps included.
        lags: How far back the terms reach. By default 1, or as far as the labels `(node, lag)` do.
        drive: A field that varies in time, `(..., steps, nodes)`.
        start: The first steps of every draw, `(..., lags, nodes)`, or one state `(nodes,)` for all of them. By default
            they are drawn from the stationary state, with any drive held at its first value.

    References:
        Aguilera, Igarashi and Shimazaki. Nonequilibrium thermodynamics of the asymmetric Sherrington-Kirkpatrick
        model. arXiv:2205.09886.

    Examples:
        >>> import networkx as nx
        >>> kinetic = KineticIsing(nx.DiGraph([("a", "b")]), [0.5, 1.0, 0.0], steps=100)
        >>> kinetic.to_matrix()
        tensor([[0.5000, 0.0000],
                [1.0000, 0.0000]])
        >>> kinetic.log_prob(kinetic.sample((5,))).shape
        torch.Size([5])
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "coupling": constraints.real_vector,
        "field": constraints.real_vector,
    }
    support = _SpinSeries()
    family: ClassVar[Family] = BINARY

    _TENSORS = ("_coupling", "_field", "drive", "start")

    def __init__(
        self,
        topology: TopologyLike,
        coupling: Values,
        field: Values = 0.0,
        *,
        steps: int,
        lags: int | None = None,
        drive: Values | None = None,
        start: Values | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.topology = lagged_topology(topology, lags)
        self.nodes, self.lags = present_nodes(self.topology), lags_of(self.topology)
        self.steps = require_count("steps", steps, self.lags)
        given = {"field": field, "drive": drive, "start": start}
        given = {name: in_node_order(name, value, self.nodes) for name, value in given.items()}
        given = {name: value for name, value in given.items() if value is not None or name == "field"}
        coupling, field, *rest = as_real_tensors(coupling=coupling, **given)  # type: ignore[arg-type]
        # These keep their own batch shapes however the distribution is expanded, so that no work is repeated.
        self._coupling = _spread("coupling", coupling, self.topology.num_terms, "terms")
        self._field = _spread("field", field, len(self.nodes), "nodes")
        self.drive = None if drive is None else self._read_drive(rest[0], self.steps)
        self.start = None if start is None else self._read_start(rest[-1])
        shapes = {"coupling": shape_of(coupling)[:-1], "field": shape_of(field)[:-1]}
        for name, table in (("drive", self.drive), ("start", self.start)):
            if table is not None:
                shapes[name] = shape_of(table)[:-2]
        validate = self._validate_args if validate_args is None else validate_args
        super().__init__(broadcast_batches(**shapes), torch.Size([self.steps, len(self.nodes)]), validate_args=False)
        self._validate_args = validate
        if validate:
            self._check_parameters(self.drive)

    @classmethod
    def from_matrix(
        cls, matrix: Any, field: Values = 0.0, *, steps: int, lags: int | None = None, **options: Any
    ) -> KineticIsing:
        """The pairwise model `H[t, v] = field[v] + Σ_u matrix[v, u]·x[t − 1, u]`.

        The non-zero entries become the terms, or all do if the matrix needs gradients.

        Args:
            matrix: Indexed `[target, source]`. It may be a labelled frame, or have batch axes first. For several lags,
                a list with a matrix for each, from lag 1 on.
            lags: If given, a tensor or an array has the shape `(..., lags, nodes, nodes)`.

        Examples:
            >>> KineticIsing.from_matrix([torch.eye(2), -torch.eye(2)], steps=10).topology.terms[-1]
            ((1, 0), (1, 2))
        """
        return cls(*read_lag_matrices(matrix, lags), field, steps=steps, **options)

    def to_matrix(self, lag: int = 1) -> Tensor:
        """The couplings at that lag as `(..., target, source)`, with gradients, and zero where there is no term."""
        graph, size = self.topology.hypergraph, len(self.nodes)
        if require_count("lag", lag) > self.lags:
            raise ValueError(f"lag must be at most the model's {self.lags}, got {lag}.")
        self.require_pairs("matrix")
        matrix = lag_matrix(graph, size, self._coupling)[..., (lag - 1) * size : lag * size]
        return matrix.expand(*self.batch_shape, size, size).contiguous()

    def require_pairs(self, container: str) -> None:
        if not (graph := self.topology.hypergraph).is_pairwise:
            term = arrow_label(self.topology.term(int(graph.orders.argmax())), self.lags)
            raise ValueError(
                f"A {container} holds only pairs, but the model has the term {term}. Read topology.terms and coupling."
            )

    def log_prob(self, value: Tensor) -> Tensor:
        """`Σ_{t ≥ lags} Σ_v log sigmoid(2·x[t, v]·H[t, v])` at x = `value`.

        The first `lags` steps are conditioned on, whatever `start` is. Without a drive, a series may have any length.

        Examples:
            >>> KineticIsing.from_matrix([[0.0]], steps=3).log_prob(torch.ones(3, 1)).exp()
            tensor(0.2500)
        """
        series = self._read_series("value", value)
        shape = broadcast_batches(distribution=self.batch_shape, value=shape_of(series)[:-2])
        field = self._field[..., None, :]
        if self.drive is not None:
            if shape_of(series)[-2] != self.steps:
                raise ValueError(f"value has {shape_of(series)[-2]} steps, but drive has {self.steps}.")
            field = field + self.drive[..., self.lags :, :]
        parts = on_one_device(self._coupling, field, series)
        score = expand_to(log_transitions(self.topology.hypergraph, self.lags, *parts).sum(-1), shape)
        # Pyro's HMC keeps its momenta where the potential is, and they have to meet the latents.
        return score.to(self._field.device) if self._coupling.requires_grad or field.requires_grad else score

    def sample(self, sample_shape: Sequence[int] = (), *, effort: float = 1.0) -> Tensor:
        """Independent series of ±1, in the parameters' dtype and on their device.

        Args:
            effort: A factor on the budget for reaching the stationary state.

        Raises:
            MixingError: If there is no `start`, and no method can vouch for the stationary state within the budget.
        """
        return self.draw(sample_shape, effort=effort).spins

    @plain_modes()
    def draw(self, sample_shape: Sequence[int] = (), *, effort: float = 1.0) -> Draws:
        """`sample`, with reports of how the first steps were drawn, and what that guarantees.

        Examples:
            >>> print(KineticIsing(Topology.grid(2, 2), 1.0, steps=10).draw())
            exact: transition matrix of 16 states (the model is small enough)
        """
        return self._draw(sample_shape, self.start, self.drive, self.steps - self.lags, _checked_effort(effort))

    @plain_modes()
    def forecast(
        self, history: Data, steps: int, sample_shape: Sequence[int] = (), *, drive: Values | None = None
    ) -> Tensor:
        """Draws `(*sample_shape, *batch, steps, nodes)` of the steps that follow a history.

        Args:
            history: A tensor of ±1, `(..., lags or more, nodes)`, whose leading axes broadcast with the batch, or a
                table that `as_spins` reads. Only its last `lags` steps matter.
            drive: The drive over the steps to come, `(..., steps, nodes)`. A model with a drive needs it.

        Examples:
            >>> KineticIsing.from_matrix([[-20.0]], steps=2).forecast(torch.ones(1, 1), 3).flatten()
            tensor([-1.,  1., -1.])
        """
        steps = require_count("steps", steps)
        if not isinstance(history, Tensor):
            history = as_spins(history, Topology(self.nodes, []))
        start = self._read_series("history", history[..., -self.lags :, :] if history.dim() > 1 else history)
        if drive is not None:
            future = as_real_tensors(drive=in_node_order("drive", drive, self.nodes), field=self._field)[0]
            drive = torch.nn.functional.pad(self._read_drive(future, steps), (0, 0, self.lags, 0))
        elif self.drive is not None:
            raise ValueError(f"The model has a drive, so pass the next {steps} steps of it as drive=.")
        return self._draw(sample_shape, start, drive, steps).spins[..., self.lags :, :].contiguous()

    @plain_modes()
    def entropy_production(self, *, transitions: int | None = None, effort: float = 1.0) -> EntropyProduction:
        """`lim E[log p(series) − log p(series reversed)] / steps` in the stationary state, in nats a step.

        That holds for any lags and terms. For pairs at one lag it is `Σ_vu (J[v, u] − J[u, v])·D[v, u]`, where J is
        `to_matrix()` and `D[v, u]` the covariance of `x[t + 1, v]` and `x[t, u]`.

        It is exact up to `lags·nodes` = 11, and otherwise simulated. The result's attribute `stderr` has the standard
        error. It has no gradients. A model with a drive has no stationary state, and is refused.

        Args:
            transitions: How many to simulate. By default, about 33 million spins' worth.
            effort: A factor on the budget for reaching the stationary state.

        Examples:
            >>> KineticIsing.from_matrix(torch.eye(3).roll(1, 0), steps=2).entropy_production()  # 3·tanh(1)
            tensor(2.2848) (exact)
        """
        if self.drive is not None:
            raise ValueError("A model with a drive has no stationary state. Build it without one.")
        if transitions is None:
            transitions = max(_SIMULATED_SPINS // len(self.nodes), _LEAST_TRANSITIONS)
        batch, model = self._flat(self.batch_shape, None)
        arguments = require_count("transitions", transitions), _checked_effort(effort)
        rates = steady.entropy_production(model, *arguments) if batch.sets else torch.zeros(0, 2)
        value, stderr = batch.per_set(rates.to(self._field.dtype).to(self._field.device)).unbind(-1)
        return EntropyProduction.of(value.contiguous(), stderr.contiguous())

    def __repr__(self) -> str:
        batch = f", batch_shape={tuple(self.batch_shape)}" if self.batch_shape else ""
        sizes = f"{len(self.nodes)} nodes, {self.topology.num_terms} terms, lags={self.lags}, steps={self.steps}"
        return f"KineticIsing({sizes}{batch})"

    def _draw(
        self, sample_shape: Sequence[int], start: Tensor | None, drive: Tensor | None, steps: int, effort: float = 1.0
    ) -> Draws:
        """Series of the start and that many more steps."""
        if not isinstance(sample_shape, Iterable):
            raise TypeError(f"sample_shape must be a tuple, such as ({sample_shape!r},), got {sample_shape!r}.")
        tables = {name: table for name, table in (("history", start), ("drive", drive)) if table is not None}
        batches = {name: table.shape[:-2] for name, table in tables.items()}
        event = self.lags + steps, len(self.nodes)
        shape = *sample_shape, *broadcast_batches(distribution=self.batch_shape, **batches)
        if (count := math.prod((*shape, *event))) > MAX_DRAWN_SPINS:
            raise ValueError(f"That would draw {count:,} spins, over the limit of {MAX_DRAWN_SPINS:,}. Draw in parts.")
        device, (batch, model) = common_device(self._field, *tables.values()), self._flat(shape, drive)
        if not count:
            return Draws(torch.empty(*shape, *event, dtype=self._field.dtype, device=device), ())
        if start is None:
            held = model._replace(field=model.field[:, :1])
            history, reports = steady.stationary_histories(held, batch.draws, effort)
        else:
            history = batch.flatten(start.detach().cpu().flatten(-2)).char().unflatten(-1, (self.lags, -1))
            reports = [Report("forward steps", "exact", "the start is given", tuple(range(batch.sets)))]
        spins = batch.restore(steady.extended(model, history, steps).flatten(2)).unflatten(-1, event)
        return Draws(spins.to(device).to(self._field.dtype, memory_format=torch.contiguous_format), tuple(reports))

    def _flat(self, shape: Sequence[int], drive: Tensor | None) -> tuple[Batch, Dynamics]:
        """The parameter sets on the CPU, where the compiled loops run."""
        if under_transform():
            raise ValueError("KineticIsing can't simulate under jit, torch.compile or torch.func. Do it outside them.")
        protect_forked_children()
        self._check_parameters(drive)
        field = self._field.detach().cpu()
        if drive is not None:
            field = (field[..., None, :] + drive.detach().cpu()).flatten(-2)
        batch = Batch(self.topology.hypergraph, self._coupling.detach().cpu(), field, shape)
        graph, coupling, field = batch.model
        return batch, Dynamics(graph, self.lags, coupling, field.unflatten(-1, (-1, len(self.nodes))))

    def _read_series(self, name: str, series: Tensor) -> Tensor:
        require_width(name, series, len(self.nodes))
        if series.dim() < 2 or shape_of(series)[-2] < self.lags:
            raise ValueError(
                f"{name} has shape {tuple(shape_of(series))}, but must be (..., steps, {len(self.nodes)}) with at "
                f"least the model's {self.lags} lags as steps."
            )
        if series.is_floating_point() and holds(~series.isnan()) is False:
            raise ValueError(
                f"{name} must hold only -1 and +1, but has NaN. fit and posterior with lags= take missing cells."
            )
        return checked_spins(name, series, len(self.nodes), self._field.dtype)

    def _read_start(self, start: Tensor) -> Tensor:
        if start.dim() < 2:
            start = _spread("start", start, len(self.nodes), "nodes").expand(self.lags, -1)
        if shape_of(start)[-2] != self.lags:
            raise ValueError(
                f"start has shape {tuple(shape_of(start))}, but must be (..., {self.lags}, {len(self.nodes)}): a state "
                "for each lag. For the end of a series pass series[-lags:], and for a batch start[..., None, :]."
            )
        return self._read_series("start", start)

    def _read_drive(self, drive: Tensor, steps: int) -> Tensor:
        shape = shape_of(drive)
        if len(shape) < 2 or shape[-2] != steps or shape[-1] not in (1, len(self.nodes)):
            raise ValueError(
                f"drive has shape {tuple(shape)}, but must be (..., {steps}, {len(self.nodes)}): steps and nodes. "
                "For one value that all nodes share at each step, pass drive[..., None]."
            )
        return drive.expand(*drive.shape[:-1], len(self.nodes))

    def _check_parameters(self, drive: Tensor | None) -> None:
        if holds(is_finite := self._coupling.isfinite()) is False:
            term = arrow_label(self.topology.term(int((~is_finite).nonzero()[0, -1])), self.lags)
            raise ValueError(f"coupling must be finite, but isn't for the term {term}.")
        if holds(~self._field.isnan()) is False:
            node = self.nodes[int(self._field.isnan().nonzero()[0, -1])]
            raise ValueError(f"field is NaN at the node {node!r}. Use 0 for no field, or ±inf to fix a spin.")
        if drive is not None and holds(drive.isfinite()) is False:
            *_, step, node = (~drive.isfinite()).nonzero()[0].tolist()
            raise ValueError(f"drive must be finite, but isn't at step {step} of the node {self.nodes[node]!r}.")


def _spread(name: str, tensor: Tensor, size: int, unit: str) -> Tensor:
    try:
        return with_last_axis(name, tensor, size, unit)
    except ValueError as error:
        hint = " The terms include each node's coupling to its own past." * (unit == "terms")
        raise ValueError(str(error).replace("Ising.", "KineticIsing.") + hint) from None


def _checked_effort(effort: float) -> float:
    if not (isinstance(effort, Real) and 0 < effort < math.inf):
        raise ValueError(f"effort must be a positive number, got {effort!r}.")
    return effort
