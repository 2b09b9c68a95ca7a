"""Calibrate the pseudo-likelihood sites of a user's own Pyro model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyro
import torch
from numpy.typing import NDArray
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.infer.mcmc.util import initialize_model
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pyro_ising.bayes.adjustment import Adjustment, padded_parameters
from pyro_ising.distribution import Ising
from pyro_ising.sites import refuse_estimated
from pyro_ising.validation import holds, shape_of

Model = Callable[..., Any]

MAX_LATENTS = 20_000
MAX_JACOBIAN_ENTRIES = 200_000_000


def calibrate(model: Model, *args: Any, **kwargs: Any) -> Model:
    """The same model, with its pseudo-likelihood sites adjusted so that its posterior has the right spread.

    A posterior on the raw pseudo-likelihood is too narrow. This finds the mode, estimates the sandwich there, and
    rescales each direction in which the latents move an Ising site's parameters. It holds for many rows or one
    network, and for parameters that are any smooth function of the latents. It is a large-sample correction, and
    doesn't make the model's density a likelihood, so don't compare models by it.

    Args:
        model: A Pyro model whose Ising sites are observed, and not subsampled.
        *args, **kwargs: What the model is called with. The result is for these data alone.

    Returns:
        A model for NUTS or a full-rank guide. Sites that are left unobserved draw from the unadjusted distribution.

    Example:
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
        names = _pseudolikelihood_sites(poutine.trace(InitMessenger(init_to_median)(model)).get_trace(*args, **kwargs))
        if not names:
            return model
        start, potential, transforms, _ = initialize_model(model, args, kwargs, init_strategy=init_to_median)
        sizes = [value.numel() for value in start.values()]
        if not sizes:
            raise ValueError("The model has no continuous latent sites, so there is no posterior to calibrate.")

        def unflatten(flat: Tensor) -> dict[str, Tensor]:
            pieces = zip(start.items(), flat.split(sizes), strict=True)
            return {name: piece.view_as(like).to(like) for (name, like), piece in pieces}

        flat = torch.cat([value.detach().flatten() for value in start.values()])
        mode = _minimise(lambda flat: potential(unflatten(flat)), flat).requires_grad_()
        latents = {name: transforms[name].inv(value) for name, value in unflatten(mode).items()}
        sites: Any = poutine.trace(poutine.condition(model, latents)).get_trace(*args, **kwargs).nodes
        return _Calibrated(model, {name: (sites[name]["value"], _adjustment(sites[name], mode)) for name in names})


class _Calibrated:
    def __init__(self, model: Model, sites: dict[str, tuple[Tensor, Adjustment]]) -> None:
        self.model = model
        self.sites = {name: (data.detach().clone(), adjustment) for name, (data, adjustment) in sites.items()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Adjust(self.sites):
            return self.model(*args, **kwargs)


class _Adjust(Messenger):
    def __init__(self, sites: dict[str, tuple[Tensor, Adjustment]]) -> None:
        super().__init__()
        self.sites = sites

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] not in self.sites or not msg["is_observed"]:
            return
        data, adjustment = self.sites[msg["name"]]
        if shape_of(msg["value"]) != shape_of(data) or holds(msg["value"] == data) is False:
            raise ValueError(
                f"The site {msg['name']!r} has other data than it was calibrated for. Call calibrate with the new data."
            )
        msg["fn"] = adjustment(msg["fn"])


def _pseudolikelihood_sites(trace: Any) -> list[str]:
    latents = sum(site["value"].numel() for _, site in prune_subsample_sites(trace).iter_stochastic_nodes())  # type: ignore[union-attr]
    names = []
    for name, site in trace.nodes.items():
        if site["type"] != "sample":
            continue
        ising = site["fn"]
        while hasattr(ising, "base_dist"):
            ising = ising.base_dist
        if isinstance(ising, Ising) and ising.likelihood == "estimated":
            refuse_estimated()
        if not isinstance(ising, Ising) or ising.likelihood != "pseudo":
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


def _minimise(potential: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """The potential needn't be convex or smooth, so it goes to a general optimiser. A rough mode is enough."""
    from scipy.optimize import minimize

    def evaluate(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        point = torch.tensor(values).to(start).requires_grad_()
        value = potential(point)
        (gradient,) = torch.autograd.grad(value, point)
        # A finite wall, which the line search can back away from.
        return value.nan_to_num(1e30, 1e30).item(), gradient.nan_to_num(0, 0, 0).double().cpu().numpy()

    result = minimize(evaluate, start.double().cpu().numpy(), jac=True, method="L-BFGS-B", options={"maxiter": 500})
    return torch.tensor(result.x).to(start)


def _adjustment(site: Any, latents: Tensor) -> Adjustment:
    ising, data = site["fn"], site["value"]
    weights = torch.as_tensor(site["scale"]).detach() * torch.as_tensor(True if site["mask"] is None else site["mask"])
    shape = torch.broadcast_shapes(ising.batch_shape, data.shape[:-1], weights.shape)
    jacobian = tuple(_jacobian(part, latents) for part in padded_parameters(ising, len(shape)))
    return Adjustment.at(ising, jacobian, data, weights.to(data.device, torch.float64).expand(shape))


def _jacobian(output: Tensor, latents: Tensor) -> Tensor:
    """`(*output.shape, latents)`, a column at a time, as the derivative of a backward pass in its input."""
    if not output.requires_grad:
        return output.new_zeros(*output.shape, len(latents))
    probe = torch.zeros_like(output, requires_grad=True)
    (pulled,) = torch.autograd.grad(output, latents, probe, create_graph=True, materialize_grads=True)
    columns = [torch.autograd.grad(entry, probe, retain_graph=True, materialize_grads=True)[0] for entry in pulled]
    return torch.stack(columns, -1)
