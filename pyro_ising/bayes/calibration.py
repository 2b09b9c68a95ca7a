"""Calibrate the pseudo-likelihood sites of a user's own Pyro model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pyro_ising.bayes.adjustment import Adjustment, padded_parameters
from pyro_ising.bayes.completed import Completed, draw_completions
from pyro_ising.bayes.latents import Latents, Model, ising_at
from pyro_ising.sites import refuse_estimated
from pyro_ising.validation import holds, shape_of

MAX_LATENTS = 20_000
MAX_JACOBIAN_ENTRIES = 200_000_000

_MOST_IMPUTATIONS = 30


def calibrate(model: Model, *args: Any, **kwargs: Any) -> Model:
    """The same model, with its pseudo-likelihood sites adjusted so that its posterior has the right spread.

    A posterior on the raw pseudo-likelihood is too narrow. This finds the mode, estimates the sandwich there, and
    rescales each direction in which the latents move an Ising site's parameters. It holds for many rows or one
    network, and for parameters that are any smooth function of the latents. It is a large-sample correction, and
    doesn't make the model's density a likelihood, so don't compare models by it.

    The data may have NaN for missing cells. They are imputed from the model, and the spread allows for them.

    Args:
        model: A Pyro model whose Ising sites are observed, and not subsampled.
        *args: What the model is called with. The result is for these data alone.
        **kwargs: Likewise.

    Returns:
        A model for NUTS or a full-rank guide. Sites that are left unobserved draw from the unadjusted distribution.

    Examples:
        >>> import pyro.distributions as dist
        >>> lattice = Topology.grid(20, 20)
        >>> def model(spins):
        ...     coupling = pyro.sample("coupling", dist.Normal(0.0, 1.0))
        ...     pyro.sample("spins", Ising(lattice, coupling[..., None]), obs=spins)
        >>> spins = Ising(lattice, 0.2).sample()
        >>> mcmc = pyro.infer.MCMC(pyro.infer.NUTS(calibrate(model, spins)), 100, disable_progbar=True)
        >>> mcmc.run(spins)
        >>> bool(0.02 < mcmc.get_samples()["coupling"].std() < 0.05)
        True
    """
    with poutine.block(), pyro.validation_enabled(False), torch.enable_grad():
        trace: Any = poutine.trace(InitMessenger(init_to_median)(model)).get_trace(*args, **kwargs)
        names = _pseudolikelihood_sites(trace)
        if not names:
            return model

        def impute_at(point: Tensor) -> dict[str, Any]:
            nodes = poutine.trace(poutine.condition(model, latents.constrained(point))).get_trace(*args, **kwargs).nodes
            return complete.redraw({name: nodes[name] for name in names})

        complete = _Complete({})
        complete.redraw({name: trace.nodes[name] for name in names})
        latents = Latents(complete(model), args, kwargs)
        mode, previous = latents.mode(latents.start), math.inf
        # Stochastic EM, until noise dominates its gains. The adjustment's Newton step goes the rest of the way.
        for _ in range(_MOST_IMPUTATIONS if complete.completions else 0):
            impute_at(mode)
            before, mode = latents.potential(mode).item(), latents.mode(mode)
            if (gain := before - latents.potential(mode).item()) >= previous:
                break
            previous = gain
        sites = {
            name: (site["value"], _adjustment(site, mode, complete.completions.get(name)))
            for name, site in impute_at(mode.requires_grad_()).items()
        }
        return _Calibrated(model, sites, complete.completions)


class _Calibrated:
    completions: Mapping[str, Tensor] = MappingProxyType({})  # for those that were saved without any

    def __init__(
        self, model: Model, sites: dict[str, tuple[Tensor, Adjustment]], completions: Mapping[str, Tensor]
    ) -> None:
        self.model, self.completions = model, completions
        self.sites = {name: (data.detach().clone(), adjustment) for name, (data, adjustment) in sites.items()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Complete(self.completions), _Adjust(self.sites):
            return self.model(*args, **kwargs)


class _Adjust(Messenger):
    def __init__(self, sites: dict[str, tuple[Tensor, Adjustment]]) -> None:
        super().__init__()
        self.sites = sites

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] not in self.sites or not msg["is_observed"]:
            return
        data, adjustment = self.sites[msg["name"]]
        if shape_of(msg["value"]) != shape_of(data) or holds(msg["value"].nan_to_num() == data.nan_to_num()) is False:
            raise ValueError(
                f"The site {msg['name']!r} has other data than it was calibrated for. Call calibrate with the new data."
            )
        msg["fn"] = adjustment(msg["fn"])


class _Complete(Messenger):
    def __init__(self, completions: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.completions = completions

    def redraw(self, sites: dict[str, Any]) -> dict[str, Any]:
        incomplete = {name: site for name, site in sites.items() if site["value"].isnan().any()}
        self.completions = {name: draw_completions(site["fn"], site["value"]) for name, site in incomplete.items()}
        return sites

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.completions and msg["is_observed"]:
            msg["fn"] = Completed(msg["fn"], self.completions[msg["name"]])


def _pseudolikelihood_sites(trace: Any) -> list[str]:
    latents = sum(site["value"].numel() for _, site in prune_subsample_sites(trace).iter_stochastic_nodes())  # type: ignore[union-attr]
    names = []
    for name, site in trace.nodes.items():
        if site["type"] != "sample" or (ising := ising_at(site)) is None:
            continue
        if ising.likelihood == "estimated":
            refuse_estimated()
        # An exact site has no way to score missing cells, so with them it is calibrated too.
        if ising.likelihood != "pseudo" and not (ising.likelihood == "exact" and site["value"].isnan().any()):
            continue
        if ising is not site["fn"]:
            raise ValueError(f"calibrate needs a bare Ising at {name!r}. Use pyro.plate and poutine.mask around it.")
        if any(frame.vectorized and frame.full_size not in (None, frame.size) for frame in site["cond_indep_stack"]):
            raise ValueError(f"calibrate needs all the rows at {name!r}, but its plate is subsampled.")
        parameters = sum(part.numel() for part in ising.unexpanded_parameters)
        if latents > MAX_LATENTS or latents * parameters > MAX_JACOBIAN_ENTRIES:
            raise ValueError(
                f"calibrate is limited to {MAX_LATENTS:,} latents, and {MAX_JACOBIAN_ENTRIES:,} for their number times "
                f"that of a site's parameters. {name!r} has {parameters:,} parameters and {latents:,} latents."
            )
        names.append(name)
    return names


def _adjustment(site: Any, latents: Tensor, completions: Tensor | None) -> Adjustment:
    ising, data = site["fn"], site["value"]
    weights = torch.as_tensor(site["scale"]).detach() * torch.as_tensor(True if site["mask"] is None else site["mask"])
    shape = torch.broadcast_shapes(ising.batch_shape, data.shape[:-1], weights.shape)
    jacobian = tuple(_jacobian(part, latents) for part in padded_parameters(ising, len(shape)))
    scored = data.expand(1, *shape, -1) if completions is None else completions
    return Adjustment.at(ising, jacobian, data, scored, weights.to(data.device, torch.float64).expand(shape))


def _jacobian(output: Tensor, latents: Tensor) -> Tensor:
    """`(*output.shape, latents)`, a column at a time, as the derivative of a backward pass in its input."""
    if not output.requires_grad:
        return output.new_zeros(*output.shape, len(latents))
    probe = torch.zeros_like(output, requires_grad=True)
    (pulled,) = torch.autograd.grad(output, latents, probe, create_graph=True, materialize_grads=True)
    columns = [torch.autograd.grad(entry, probe, retain_graph=True, materialize_grads=True)[0] for entry in pulled]
    return torch.stack(columns, -1)
