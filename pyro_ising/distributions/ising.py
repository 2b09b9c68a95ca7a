"""The Ising model as a Pyro distribution: shapes, labels and Pyro's contract."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_ising import exact
from pyro_ising.distributions.batching import Batch
from pyro_ising.distributions.chain import Chain
from pyro_ising.distributions.coupled import Coupled, expand_to
from pyro_ising.distributions.likelihoods import LIKELIHOODS, Likelihood, log_likelihood
from pyro_ising.distributions.matrices import read_matrix
from pyro_ising.distributions.outcomes import BestState, Draws, LogPartition, mark_best
from pyro_ising.distributions.sites import default, guards, support
from pyro_ising.distributions.sites.callers import Callers
from pyro_ising.families.binary import BINARY, checked_spins
from pyro_ising.families.family import Family
from pyro_ising.families.spins import Given, as_spins, read_given
from pyro_ising.graphs.columns import is_sample_set
from pyro_ising.graphs.parameters import Parameters, clamped, condition
from pyro_ising.graphs.polynomial import evaluate
from pyro_ising.graphs.topology import Label, Topology, TopologyLike, as_topology
from pyro_ising.sampling import annealing, marginals, search, traceable
from pyro_ising.sampling.glauber import Persistent
from pyro_ising.sampling.planner import Auto
from pyro_ising.sampling.sampler import Sampler
from pyro_ising.utils.archive import Saveable
from pyro_ising.utils.arguments import require_choice, require_count
from pyro_ising.utils.devices import CPU, common_device, delivered, device_for_doubles, on_one_device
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

MAX_ENUMERATED_NODES = 16

_DEFAULT_SAMPLER = Auto()


class Ising(Coupled, Saveable):
    """`p(x) ∝ exp(Σ_v field[v]·x_v + Σ_t coupling[t]·Π_{v∈t} x_v)` on `x ∈ {−1, +1}ⁿ`.

    The last axis of `coupling` is terms, and of `field` nodes, at full length or 1. The axes before it are the
    batch, so a scalar latent is passed as `theta[..., None]`. A number or 0-d tensor is shared by all.

    By default `log_prob` is the log **pseudo**-likelihood. It gives consistent estimates at any size, but it
    isn't normalised, and a posterior built on it has the wrong width. So if no likelihood is named, Pyro's MCMC
    scores the site exactly where that is cheap, and otherwise calibrates it. Mixtures need `likelihood="exact"`.

    Args:
        topology: A `Topology` or a networkx graph.
        coupling: The weight of each term. A positive pair coupling favours agreement.
        field: The weight of each node. An infinite one fixes the spin.
        likelihood: What `log_prob` is. `"pseudo"`: `Σ_v log p(x_v | the rest)`, for observed spins. It is the
            default, but only if it is named does MCMC leave it raw. `"exact"`: normalised, for observed or latent
            spins. `"unnormalized"`: the log weight, for latent spins under fixed parameters. `"estimated"`: the
            log weight less that of `Persistent` chains, whose gradient is the likelihood's though its value is
            not; for SVI and training loops.
        sampler: `Auto()` by default, or `Glauber(sweeps)` or `Persistent(chains, sweeps)`.

    References:
        Nguyen, Zecchina and Berg (2017). Inverse statistical problems: from the inverse Ising problem to data
        science. Advances in Physics 66(3). arXiv:1702.01522.

    Examples:
        >>> ising = Ising(Topology.grid(3, 3), coupling=0.3, field=0.1)
        >>> ising.log_prob(ising.sample((5,))).shape
        torch.Size([5])
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "coupling": constraints.real_vector,
        "field": constraints.real_vector,
    }
    support = support.spins
    family: ClassVar[Family] = BINARY
    _is_likelihood_named = False

    def __init__(
        self,
        topology: TopologyLike,
        coupling: Values,
        field: Values = 0.0,
        *,
        likelihood: Likelihood | None = None,
        sampler: Sampler | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if likelihood is not None:
            require_choice("likelihood", likelihood, LIKELIHOODS)
        if sampler is not None and not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be Auto(), Glauber(sweeps) or Persistent(chains, sweeps), got {sampler!r}.")
        if likelihood == "estimated" and not isinstance(sampler, Persistent):
            raise ValueError(
                f'likelihood="estimated" needs sampler=Persistent(chains, sweeps), got {sampler!r}. '
                "Make it once, outside the model."
            )
        self.topology = as_topology(topology)
        self.likelihood: Likelihood = likelihood or "pseudo"
        self._is_likelihood_named = likelihood is not None
        self.sampler = sampler or _DEFAULT_SAMPLER
        if likelihood == "exact":
            exact.require_plan(self.topology.hypergraph)
        coupling, field = as_real_tensors(coupling=coupling, field=field)
        # These keep their own batch shapes however the distribution is expanded, so that no work is repeated.
        self._coupling = with_last_axis("coupling", coupling, self.topology.num_terms, "terms")
        self._field = with_last_axis("field", field, self.topology.num_nodes, "nodes")
        batch_shape = broadcast_batches(coupling=shape_of(coupling)[:-1], field=shape_of(field)[:-1])
        validate = self._validate_args if validate_args is None else validate_args
        super().__init__(batch_shape, torch.Size([self.topology.num_nodes]), validate_args=False)
        self._validate_args = validate
        if validate:
            self._check_parameters()

    @classmethod
    def from_matrix(cls, matrix: Values, field: Values = 0.0, **options: Any) -> Ising:
        """The pairwise model with `coupling[u, v] = matrix[u, v]`, each pair counted once.

        The matrix is symmetric with a zero diagonal, and may be batched or a labelled frame. Its non-zero
        entries become the terms, or all pairs do if it needs gradients.

        Examples:
            >>> Ising.from_matrix([[0.0, 0.5], [0.5, 0.0]]).coupling
            tensor([0.5000])
        """
        return cls(*read_matrix(matrix, field), **options)

    @property
    def has_default_likelihood(self) -> bool:
        """Whether no likelihood was named, which leaves MCMC to choose one."""
        return self.likelihood == "pseudo" and not self._is_likelihood_named

    @classmethod
    def infer_shapes(  # type: ignore[override]
        cls, topology: Topology, coupling: Sequence[int], field: Sequence[int] = ()
    ) -> tuple[torch.Size, torch.Size]:
        """The batch and event shapes for parameters of these shapes."""
        batch_shape = broadcast_batches(coupling=coupling[:-1], field=field[:-1])
        return batch_shape, torch.Size([as_topology(topology).num_nodes])

    def log_prob(self, value: Tensor) -> Tensor:
        """The log pseudo-likelihood, unless `likelihood` says otherwise.

        That is `Σ_v log sigmoid(2·x_v·h_v)` at x = `value`, where
        `h_v = field[v] + Σ_{t∋v} coupling[t]·Π_{u∈t, u≠v} x_u` is the local field.

        References:
            Nguyen, Zecchina and Berg (2017). Inverse statistical problems: from the inverse Ising problem to data
            science. Advances in Physics 66(3). arXiv:1702.01522.
        """
        value = self._from_labelled(value)
        if torch.compiler.is_compiling():
            return self._own_log_prob(value)
        callers = Callers()
        guards.refuse_misuse(self, callers)
        if self.has_default_likelihood and callers.is_mcmc_site:
            require_width("value", value, self.topology.num_nodes)
            shape = broadcast_batches(distribution=self.batch_shape, value=shape_of(value)[:-1])
            return self._beside_latents(expand_to(default.score_under_mcmc(self, value, callers), shape))
        score = self._own_log_prob(value)
        if self.likelihood == "pseudo" and (callers.potential is not None or callers.is_corrected):
            default.watch_stray(score, self, callers)
        return score if callers.potential is None else self._beside_latents(score)

    def log_weight(self, value: Tensor) -> Tensor:
        """The exponent `Σ_v field[v]·x_v + Σ_t coupling[t]·Π_{v∈t} x_v` at x = `value`: `log p(x) + log Z`."""
        spins, shape = self._read_spins("value", self._from_labelled(value))
        return expand_to(evaluate(self.topology.hypergraph, *on_one_device(self._coupling, self._field, spins)), shape)

    def sample(self, sample_shape: Sequence[int] = (), given: Given = None) -> Tensor:
        """Independent draws of ±1, in the parameters' dtype and on their device.

        Args:
            given: Spins to condition on: `{label: ±1}`, or spins `(..., nodes)` with NaN where free, whose
                leading axes broadcast with the batch.

        Raises:
            MixingError: If the default sampler can't vouch for the draws within its budget.
        """
        if not traceable.under_transform():
            return self.draw(sample_shape, given).spins
        batch = self._batch(sample_shape, given)
        return self._restore(batch, traceable.draw(batch.model, batch.draws, self.sampler))

    @plain_modes()
    def draw(self, sample_shape: Sequence[int] = (), given: Given = None) -> Draws:
        """`sample`, with reports of the methods chosen, why, and what they guarantee.

        Examples:
            >>> print(Ising(Topology.grid(2, 2), 1.0).draw((10,)))
            exact: enumeration of 16 states (the model is small or thin enough)
        """
        batch = self._batch(sample_shape, given)
        if not batch.sets * batch.draws:
            return Draws(batch.model.field.new_empty(*batch.shape, *self.event_shape), ())
        spins, reports = self.sampler.draw(batch.model, batch.draws)
        return Draws(self._restore(batch, spins), tuple(reports))

    def chain(self, shape: Sequence[int] = (), *, start: Values | None = None, given: Given = None) -> Chain:
        """Resumable Glauber chains, from `start` or from random spins. The spins in `given` stay clamped."""
        if start is None:
            return Chain(self._batch(shape, given), None)
        spins, _ = self._read_spins("start", as_real_tensors(start=self._from_labelled(start))[0])
        return Chain(self.to(common_device(self._field, spins))._batch(shape, given, spins.shape[:-1]), spins)

    @plain_modes()
    def log_partition(self, stderr: float = 0.1) -> LogPartition:
        """`log Z = log Σ_x exp(log_weight(x))`, with gradients: exact within reach, and otherwise estimated.

        The estimate is annealed importance sampling over a factor on the couplings, run from 0 to 1 and from 1 to 0.
        Bennett's acceptance ratio joins the two directions.

        Args:
            stderr: The estimate's run is doubled until its standard error is under this.

        References:
            - Dechter. Bucket elimination: a unifying framework for reasoning.
            - Neal (2001). Annealed importance sampling. Statistics and Computing 11.
            - Shirts, Bair, Hooker and Pande (2003). Equilibrium free energies from nonequilibrium measurements using
              maximum-likelihood methods. Physical Review Letters 91, 140601.

        Examples:
            >>> Ising(Topology.grid(1, 2), 1.0).log_partition()
            LogPartition(value=tensor(1.8201), stderr=tensor(0.))
        """
        if not stderr > 0:
            raise ValueError(f"stderr must be positive, got {stderr!r}.")

        def with_error(model: Parameters) -> Tensor:
            if not self._auto.reaches_exactly(model):
                return torch.stack(annealing.estimate_log_partition(model, self._auto, stderr), -1)
            value = exact.log_partition(model)
            return torch.stack([value, torch.zeros_like(value)], -1)

        both = self._per_set(self._batch(detach=False), with_error, 2)
        return LogPartition(both[..., 0], both[..., 1].detach())

    @plain_modes()
    def marginals(self, given: Given = None, *, draws: int = 4096) -> Tensor:
        """E[x]: exact within reach of `Auto`, and otherwise from draws, with a standard error under `1 / sqrt(draws)`.

        The estimate is Rao–Blackwellised: it averages `E[x_v | the rest] = tanh(h_v)` over `draws` states, with h the
        local field of `log_prob`.
        """
        compute = partial(marginals.marginals, sampler=self.sampler, draws=require_count("draws", draws))
        return self._per_set(self._batch(given=given, detach=False), compute, *self.event_shape)

    @plain_modes()
    def most_likely(self, given: Given = None) -> BestState:
        """`argmax_x log_weight(x)`, by variable elimination within reach and by simulated annealing beyond.

        Its attribute `exact` is False if it is only the best that annealing found.

        References:
            Dechter. Bucket elimination: a unifying framework for reasoning.
        """
        is_exact = True

        def best(model: Parameters) -> Tensor:
            nonlocal is_exact
            spins, is_exact = search.most_likely(model, self._auto)
            return spins[:, 0]

        return mark_best(self._per_set(self._batch(given=given), best, *self.event_shape).contiguous(), is_exact)

    @plain_modes()
    def condition(self, values: Mapping[Label, float | Tensor]) -> Ising:
        """The model `p(x_free | x_fixed = values)` on the other nodes. The values may be batched tensors.

        Each term loses its fixed nodes, and its coupling is multiplied by their spins. A term with one node left adds
        to that node's field.

        Examples:
            >>> Ising(Topology("a b c".split(), [("a", "b", "c")]), 0.5).condition({"a": -1}).coupling
            tensor([-0.5000])
        """
        if not isinstance(values, Mapping):
            raise TypeError(f"values must map node labels to ±1, got {type(values).__name__}.")
        given = read_given(values, self.topology, self._field)
        free = np.ones(self.topology.num_nodes, np.bool_)
        free[[self.topology.index(label) for label in values]] = False
        if not free.any():
            raise ValueError("values fixes every node, which leaves no model. Use log_prob to score a full state.")
        if given[..., torch.from_numpy(~free)].isnan().any():
            raise ValueError("values must hold only -1 and +1, but has NaN. Leave the free nodes out.")
        graph, coupling, field = condition(
            self.topology.hypergraph, *self.to(given.device).unexpanded_parameters, free, given
        )
        labels = tuple(label for label, kept in zip(self.topology.nodes, free, strict=True) if kept)
        # The chains of a Persistent belong to the whole model.
        sampler = self.sampler
        if isinstance(sampler, Persistent):
            sampler = Persistent(sampler.chains, sampler.sweeps)
        model = Ising(
            Topology.from_hypergraph(labels, graph),
            coupling,
            field,
            likelihood=None if self.has_default_likelihood else self.likelihood,
            sampler=sampler,
            validate_args=self._validate_args,
        )
        return model.expand(broadcast_batches(distribution=self.batch_shape, values=given.shape[:-1]))

    @property
    @plain_modes()
    def mean(self) -> Tensor:
        """`E[x_v] = ∂ log Z / ∂ field[v]`, exactly. Beyond exact reach it refuses, and `marginals` estimates it."""
        return self._per_set(self._batch(detach=False), lambda model: exact.moments(model).nodes, *self.event_shape)

    @property
    def variance(self) -> Tensor:
        """`1 − E[x_v]²`, exactly."""
        return 1 - self.mean.square()

    @plain_modes()
    def term_moments(self) -> Tensor:
        """`E[Π_{v∈t} x_v] = ∂ log Z / ∂ coupling[t]` for each term, exactly."""
        batch = self._batch(detach=False)
        return self._per_set(batch, lambda model: exact.moments(model).terms, self.topology.num_terms)

    @plain_modes()
    def entropy(self) -> Tensor:
        """`−Σ_x p(x)·log p(x)`, in nats, exactly."""
        return self._per_set(self._batch(detach=False), exact.entropy)

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        # NUTS enumerates any site that allows it, which is right only for a normalised density.
        return self.likelihood == "exact" and self.topology.num_nodes <= MAX_ENUMERATED_NODES

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if not self.has_enumerate_support:
            raise NotImplementedError(
                f'Enumeration needs likelihood="exact" and at most {MAX_ENUMERATED_NODES} spins, got '
                f"likelihood={self.likelihood!r} and {self.topology.num_nodes} spins."
            )
        size = self.topology.num_nodes
        bits = torch.arange(2**size)[:, None] >> torch.arange(size - 1, -1, -1)
        states = (2 * (bits & 1) - 1).to(self._field).view(-1, *[1] * len(self.batch_shape), size)
        return states.expand(-1, *self.batch_shape, -1) if expand else states

    def __repr__(self) -> str:
        batch = f", batch_shape={tuple(self.batch_shape)}" if self.batch_shape else ""
        return f"Ising({self.topology!r}{batch}, likelihood={self.likelihood!r})"

    @property
    def _auto(self) -> Auto:
        return self.sampler if isinstance(self.sampler, Auto) else _DEFAULT_SAMPLER

    def _own_log_prob(self, value: Tensor) -> Tensor:
        spins, shape = self._read_spins("value", value)
        graph = self.topology.hypergraph
        return expand_to(
            log_likelihood(self.likelihood, graph, self._coupling, self._field, spins, self.sampler), shape
        )

    def _beside_latents(self, score: Tensor) -> Tensor:
        """Pyro's HMC keeps its momenta where the potential is, and they have to meet the latents."""
        return score if score.device == self._field.device else score.to(self._field.device)

    def _check_parameters(self) -> None:
        bad_couplings, bad_fields = ~self._coupling.isfinite(), self._field.isnan()
        if holds(~bad_couplings) is False:
            position = bad_couplings.nonzero()[0].tolist()
            raise ValueError(
                f"coupling must be finite, but is {self._coupling[tuple(position)].item()} for the term "
                f"{self.topology.term(position[-1])!r}. Use 0 for a term that has no effect."
            )
        if holds(~bad_fields) is False:
            node = self.topology.nodes[int(bad_fields.nonzero()[0, -1])]
            raise ValueError(f"field is NaN at the node {node!r}. Use 0 for no field, or ±inf to fix a spin.")

    def _from_labelled(self, value: Any) -> Any:
        """A dimod `SampleSet` has its own order of columns, so it is read by its labels."""
        return value if isinstance(value, Tensor) or not is_sample_set(value) else as_spins(value, self.topology)

    def _read_spins(self, name: str, value: Tensor) -> tuple[Tensor, torch.Size]:
        has_doubles = not isinstance(value, Tensor) or value.is_cpu or device_for_doubles(value.device) != CPU
        spins = checked_spins(name, value, self.topology.num_nodes, self._field.dtype if has_doubles else torch.float32)
        return spins, broadcast_batches(**{"distribution": self.batch_shape, name: shape_of(spins)[:-1]})

    def _batch(
        self,
        sample_shape: Sequence[int] = (),
        given: Given = None,
        other: Sequence[int] = (),
        detach: bool = True,
    ) -> Batch:
        if not isinstance(sample_shape, Iterable):
            raise TypeError(f"sample_shape must be a tuple, such as ({sample_shape!r},), got {sample_shape!r}.")
        protect_forked_children()
        self._check_parameters()
        coupling, field = (self._coupling.detach(), self._field.detach()) if detach else (self._coupling, self._field)
        shape = self.batch_shape
        if given is not None:
            spins = read_given(given, self.topology, field)
            shape = broadcast_batches(distribution=shape, given=shape_of(spins)[:-1])
            coupling, field = delivered(coupling, spins.device), clamped(delivered(field, spins.device), spins)
        shape = broadcast_batches(distribution=(*sample_shape, *shape), start=other)
        return Batch(self.topology.hypergraph, coupling, field, shape)

    def _restore(self, batch: Batch, spins: Tensor) -> Tensor:
        return batch.restore(spins).to(batch.model.field.dtype, memory_format=torch.contiguous_format)

    def _per_set(self, batch: Batch, compute: Callable[[Parameters], Tensor], *shape: int) -> Tensor:
        """What `compute`, which may use float64, gives in that shape for each parameter set."""
        like = batch.model.field
        if not batch.sets:
            return batch.per_set((batch.model.coupling.sum() + like.sum()).expand(0, *shape))
        return batch.per_set(compute(batch.model.for_doubles()).to(like.dtype).to(like.device))
