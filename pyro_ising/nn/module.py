"""An Ising model as a layer in a PyTorch training loop."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from pyro_ising.distributions.ising import Ising
from pyro_ising.families.levels import Missing, read_missing
from pyro_ising.families.spins import as_spins
from pyro_ising.fitting.decimate import decimate
from pyro_ising.graphs.columns import Data, occurrences
from pyro_ising.graphs.topology import Label, Topology, TopologyLike
from pyro_ising.nn import checkpoint
from pyro_ising.nn.losses import Loss, row_losses
from pyro_ising.sampling.glauber import Persistent
from pyro_ising.selection.submodel import all_but_weakest
from pyro_ising.utils.archive import Saveable
from pyro_ising.utils.arguments import require_choice, require_count
from pyro_ising.utils.tensors import Values, broadcast_batches, with_last_axis

# Hidden units that start alike stay alike.
_HIDDEN_COUPLING_SD = 0.05
# torch's own key for what `get_extra_state` returns.
_DESCRIPTION_KEY = "_extra_state"


class IsingModule(nn.Module, Saveable):
    """Owns couplings and fields, and returns an `Ising` when called. `PyroModule[IsingModule]` is its Pyro form.

    Args:
        topology: A `Topology` or a networkx graph.
        coupling: Starting values. By default they are 0, but small and random at hidden nodes.
        field: Starting values.
        hidden: The nodes that data never hold. A count adds that many, `"h0", "h1", …`, each joined to every node.
        chains: How many chains the contrastive loss keeps.
        sweeps: How far each step moves them.

    Attributes:
        topology: All the nodes and terms, hidden and pruned ones too. `coupling`, `field` and `kept` follow it.
        kept: Which terms haven't been pruned. The others' entries in `coupling` are ignored.
        visible, hidden: The labels of the nodes that data hold, and of the rest.

    Examples:
        >>> layer, network = IsingModule(Topology.complete(3)), torch.nn.Linear(5, 3)
        >>> inputs, labels = torch.randn(32, 5), torch.randint(2, (32, 3))
        >>> layer.loss(layer(network(inputs)), labels).backward()
        >>> layer.coupling.grad.shape, layer(network(inputs)).marginals().shape
        (torch.Size([3]), torch.Size([32, 3]))
    """

    kept: Tensor

    def __init__(
        self,
        topology: TopologyLike,
        coupling: Values | None = None,
        field: Values = 0.0,
        *,
        hidden: int | Iterable[Label] = (),
        chains: int = 128,
        sweeps: int = 10,
    ) -> None:
        super().__init__()
        start = Ising(topology, 0.0 if coupling is None else coupling, field, validate_args=True)
        if start.batch_shape:
            raise ValueError(f"coupling and field must start one model, got batch shape {tuple(start.batch_shape)}.")
        self.topology, self.hidden = _with_hidden(start.topology, hidden)
        checkpoint.plain_label(self.topology.nodes)  # so that saving doesn't fail after the training
        is_visible = ~torch.isin(self._positions(self.topology.nodes), self._positions(self.hidden))
        self.visible = tuple(node for node, seen in zip(self.topology.nodes, is_visible.tolist(), strict=True) if seen)
        if not self.visible:
            raise ValueError("hidden names every node, which leaves none for the data.")
        self._columns, self._visible_positions = Topology(self.visible, []), is_visible.nonzero()[:, 0]
        self.chains = Persistent(chains, sweeps)

        initial = start.coupling.new_zeros(self.topology.num_terms)
        at_hidden = torch.from_numpy(self.topology.hypergraph.count_members(~is_visible.numpy()) > 0)
        initial[at_hidden] = _HIDDEN_COUPLING_SD * torch.randn_like(initial[at_hidden])
        if coupling is not None:
            initial[: start.topology.num_terms] = start.coupling.detach()
        self.coupling = nn.Parameter(initial)
        added = self.topology.num_nodes - start.topology.num_nodes
        self.field = nn.Parameter(nn.functional.pad(start.field.detach(), (0, added)).clone())
        self.register_buffer("kept", torch.ones_like(initial, dtype=torch.bool))
        self._kept_terms, self._kept_topology = torch.arange(len(initial), device="cpu"), self.topology

    def forward(self, field: Tensor | None = None, coupling: Tensor | None = None, **options: Any) -> Ising:
        """The model on the terms that are kept. Further keywords go to `Ising`.

        Args:
            field: Added to the module's own, such as a network's output `(rows, visible nodes)` or `(rows, nodes)`.
            coupling: Likewise, `(rows, terms)` over all of `topology.terms`.
        """
        total_coupling: Tensor = self.coupling
        total_field: Tensor = self.field
        if coupling is not None:
            total_coupling = total_coupling + with_last_axis("coupling", coupling, self.topology.num_terms, "terms")
        if field is not None:
            if field.shape[-1:] != (self.topology.num_nodes,):
                field = self._widened(with_last_axis("field", field, len(self.visible), "visible nodes"), 0.0)
            total_field = total_field + field
        # Loading a state and DistributedDataParallel both write to the buffer directly.
        terms = self.kept.nonzero()[:, 0].cpu()
        if not torch.equal(terms, self._kept_terms):
            graph = self.topology.hypergraph.select_terms(terms.numpy())
            self._kept_terms, self._kept_topology = terms, self.topology.with_graph(graph)
        return Ising(self._kept_topology, total_coupling[..., terms], total_field, **options)

    def loss(
        self, model: Ising, data: Data, method: Loss = "pseudo", *, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Tensor:
        """Minus the log likelihood of the rows, or a stand-in for it.

        For a row x, the pseudo-likelihood's loss is `−Σ_v log p(x_v | the rest)`. The exact one is
        `−log Σ_z p(x, z)`, over the unobserved spins z. The contrastive one is
        `Σ_i log_weight(y_i) / m − log_weight(x, z)`, where y_1 … y_m are the module's chains and z is drawn by a
        short chain with x clamped. Where each row has parameters of its own, its y start from the row instead.

        Args:
            model: p. What a call of this module returned, through `DistributedDataParallel` if that wraps it.
            data: The rows x of the visible nodes, as anything `as_spins` takes.
            method: `"pseudo"`-likelihood needs every spin. `"contrastive"` and `"exact"` sum over hidden nodes and
                missing cells. The contrastive loss has the likelihood's gradient if its chains keep up with the
                parameters, but its value means nothing.
            reduction: Over the rows.

        References:
            - Nguyen, Zecchina and Berg (2017). Inverse statistical problems: from the inverse Ising problem to data
              science. Advances in Physics 66(3). arXiv:1702.01522.
            - Fischer and Igel. Training restricted Boltzmann machines: an introduction.
        """
        require_choice("method", method, get_args(Loss))
        require_choice("reduction", reduction, ("mean", "sum", "none"))
        losses = row_losses(method, model, self._rows_for(model, data), self.chains)
        return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()

    def given(self, data: Data, *, positive: Hashable = None, missing: Missing = None) -> Tensor:
        """Data as spins over all the nodes, NaN where hidden or missing: what the model's `given=` takes."""
        return self._widened(
            as_spins(data, self._columns, positive=positive, missing=read_missing(missing) | {None}), torch.nan
        ).to(self.kept.device)

    def prune(self, model: Ising, share: float) -> int:
        """Drop this share of the model's terms, at least one: those of smallest coupling. Returns how many went.

        Couplings that differ by row are ranked by their root mean square.
        """
        self._require_own(model)
        if not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, got {share!r}.")
        if not model.topology.num_terms:
            return 0
        strength = model.coupling.detach().reshape(-1, model.topology.num_terms).square().mean(0)
        return self._keep(all_but_weakest(strength, share))

    def decimate(self, model: Ising, data: Data) -> int:
        """Drop the terms that these rows don't support, by the rule of `decimate`. Returns how many went.

        Fields that differ by row are allowed for, so a term goes if the network already explains it.
        """
        spins = self._rows_for(model, data)
        coupling, field = (part.detach() for part in model.unexpanded_parameters)
        if self.hidden or coupling.shape[:-1].numel() > 1:
            raise ValueError("decimate can't weigh hidden nodes, or couplings that differ by row. Use prune.")
        by_row = field.expand_as(spins).reshape(-1, self.topology.num_nodes, 1)
        # Each node regresses on its own field, in units that don't depend on how far the network has trained.
        shifts = by_row - by_row[:1]
        covariates = (shifts / shifts.std(0)).nan_to_num() if shifts.any() else None
        chosen = decimate(
            spins.flatten(end_dim=-2), model.topology, covariates=covariates, method="pseudo"
        ).model.topology
        positions = torch.from_numpy(model.topology.hypergraph.positions_of(chosen.hypergraph))
        return self._keep(torch.isin(torch.arange(model.topology.num_terms, device="cpu"), positions))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> IsingModule:
        """Rebuild a module from its `state_dict` alone, or from a larger one's where its keys start with `prefix`."""
        if prefix + _DESCRIPTION_KEY not in state:
            found = [key.removesuffix(_DESCRIPTION_KEY) for key in state if key.endswith(_DESCRIPTION_KEY)]
            raise ValueError(f"state holds no IsingModule at prefix={prefix!r}. The prefixes to try are {found}.")
        topology, hidden, chains = checkpoint.decode(state[prefix + _DESCRIPTION_KEY])
        own = {name: state[prefix + name] for name in ("coupling", "field", "kept", _DESCRIPTION_KEY)}
        module = cls(topology, own["coupling"], own["field"], hidden=hidden, chains=chains.chains, sweeps=chains.sweeps)
        module.load_state_dict(own)
        return module

    def get_extra_state(self) -> Tensor:
        return checkpoint.encode(checkpoint.Description(self.topology, self.hidden, self.chains))

    def set_extra_state(self, state: Tensor) -> None:
        saved = checkpoint.decode(state).chains
        self.chains.spins = saved.spins if saved.chains == self.chains.chains else None

    def extra_repr(self) -> str:
        return f"{len(self.visible)} visible and {len(self.hidden)} hidden nodes, {int(self.kept.sum())} terms"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # torch copies the parameters before it calls set_extra_state, which would be too late to refuse.
        if prefix + _DESCRIPTION_KEY in state_dict:
            topology, hidden, _ = checkpoint.decode(state_dict[prefix + _DESCRIPTION_KEY])
            if (topology, hidden) != (self.topology, self.hidden):
                raise ValueError(
                    f"The state was saved with other nodes, terms or hidden nodes, or in another order: {topology!r} "
                    f"against this module's {self.topology!r}. Rebuild it with IsingModule.from_state_dict."
                )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _positions(self, labels: Iterable[Label]) -> Tensor:
        return torch.tensor([self.topology.index(label) for label in labels], dtype=torch.long, device="cpu")

    def _widened(self, visible: Tensor, fill: float) -> Tensor:
        full = visible.new_full((*visible.shape[:-1], self.topology.num_nodes), fill)
        return full.index_copy(-1, self._visible_positions.to(visible.device), visible)

    def _rows_for(self, model: Ising, data: Data) -> Tensor:
        self._require_own(model)
        spins = self.given(data)
        if (counts := occurrences(data)) is not None:
            spins = spins.repeat_interleave(torch.tensor(counts.tolist(), device=spins.device), 0)
        if broadcast_batches(model=model.batch_shape, data=spins.shape[:-1]).numel() != spins.shape[:-1].numel():
            raise ValueError(
                f"The model has batch shape {tuple(model.batch_shape)}, but data has rows {tuple(spins.shape[:-1])}. "
                "Give the module one field or coupling vector for each row."
            )
        return spins

    def _require_own(self, model: Ising) -> None:
        if not isinstance(model, Ising) or model.topology.nodes != self.topology.nodes:
            raise TypeError(
                f"model must be what this module returned, as in layer.loss(layer(), data), got {type(model).__name__}."
            )

    def _keep(self, stays: Tensor) -> int:
        if len(stays) != self.kept.sum():
            raise ValueError("model was made before the last pruning. Call the module again.")
        # The parameters stay as they are, so that optimisers and other processes' copies remain valid.
        self.kept[self.kept.clone()] = stays.to(self.kept.device)
        return int((~stays).sum())


def _with_hidden(topology: Topology, hidden: int | Iterable[Label]) -> tuple[Topology, tuple[Label, ...]]:
    if isinstance(hidden, Integral):
        units = tuple(f"h{unit}" for unit in range(require_count("hidden", hidden, minimum=0)))
        links = [(node, unit) for node in topology.nodes for unit in units]
        return Topology([*topology.nodes, *units], [*topology.terms, *links]), units
    if isinstance(hidden, str) or not isinstance(hidden, Iterable):
        raise TypeError(f"hidden must be a count or a list of nodes, got {hidden!r}.")
    return topology, tuple(topology.nodes[position] for position in sorted(set(map(topology.index, hidden))))
