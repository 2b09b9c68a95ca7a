"""A Pyro model's continuous latents as one unconstrained vector."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median, init_to_sample
from pyro.infer.mcmc.util import initialize_model
from torch import Tensor
from torch.distributions import biject_to

from pyro_ising.distributions.sites.probe import is_discrete, is_latent
from pyro_ising.distributions.sites.support import LATENT_CHOICES
from pyro_ising.distributions.sites.views import view_at

Model = Callable[..., Any]

# The key by which a site's `infer` says that calibrate has put a stand-in there.
IS_CALIBRATED = "ising_is_calibrated"


def starting_trace(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return poutine.trace(InitMessenger(_starting_value)(model)).get_trace(*args, **kwargs)


def _starting_value(site: Any, strategy: Callable[[Any], Tensor] = init_to_median) -> Tensor:
    if (view := view_at(site)) is not None and not view.ising.has_enumerate_support:
        raise ValueError(f"The Ising site {site['name']!r} is latent, and can't be summed out. {LATENT_CHOICES}")
    value: Tensor
    try:
        value = init_to_sample(site) if is_discrete(site) else strategy(site)
    except NotImplementedError:  # an improper prior
        transform = biject_to(site["fn"].support)
        value = transform(torch.zeros(transform.inverse_shape(site["fn"].shape())))
    return value


def refuse_strays(model: Model, trace: Any) -> None:
    """Take the density's gradient at this trace, which raises if it passes through a score outside any Ising site.

    `Latents` does as much, but needs a model that NUTS could run.
    """
    latents = {name: site for name, site in trace.nodes.items() if is_latent(site)}
    values = {name: site["value"].detach().requires_grad_(not is_discrete(site)) for name, site in latents.items()}
    inputs = trace.nodes["_INPUT"]
    scored: Any = poutine.trace(poutine.condition(model, values)).get_trace(*inputs["args"], **inputs["kwargs"])
    density = torch.as_tensor(scored.log_prob_sum())
    leaves = [*values.values(), *(scored.nodes[name]["value"] for name in scored.param_nodes)]
    if density.requires_grad and (tracked := [leaf for leaf in leaves if leaf.requires_grad]):
        torch.autograd.grad(density, tracked, allow_unused=True)


class Latents:
    """A model's density as a function of that vector.

    Attributes:
        start: The priors' medians.
    """

    def __init__(self, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Pyro would count the plates in the same way, but fails on an improper prior.
        drawn = InitMessenger(partial(_starting_value, strategy=init_to_sample))(model)
        sites: Any = poutine.trace(drawn).get_trace(*args, **kwargs).nodes.values()
        dims = [frame.dim for site in sites for frame in site.get("cond_indep_stack", ()) if frame.vectorized]
        with torch.enable_grad():
            self._like, self._potential, self._transforms, _ = initialize_model(
                model, args, kwargs, max_plate_nesting=-min(dims, default=0), init_strategy=_starting_value
            )
        if not self._like:
            raise ValueError("The model has no continuous latent sites, so there is no posterior to find.")
        self.start = torch.cat([value.detach().flatten() for value in self._like.values()])

    def potential(self, flat: Tensor) -> Tensor:
        """The negative log density."""
        return self._potential(self._unflattened(flat))  # type: ignore[no-any-return]

    def constrained(self, flat: Tensor) -> dict[str, Tensor]:
        return {name: self._transforms[name].inv(value) for name, value in self._unflattened(flat).items()}

    def flattened(self, values: dict[str, Tensor]) -> Tensor:
        """The inverse of `constrained`."""
        return torch.cat([self._transforms[name](values[name]).flatten() for name in self._like])

    def mode(self, start: Tensor) -> Tensor:
        """The potential needn't be convex or smooth, so it goes to a general optimiser. A rough mode is enough."""
        from scipy.optimize import minimize

        def evaluate(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            point = torch.tensor(values, dtype=start.dtype, device=start.device).requires_grad_()
            value = self.potential(point)
            (gradient,) = torch.autograd.grad(value, point)
            # A finite wall, which the line search can back away from.
            return value.nan_to_num(1e30, 1e30).item(), gradient.nan_to_num(0, 0, 0).cpu().double().numpy()

        first = start.detach().cpu().double().numpy()
        result = minimize(evaluate, first, jac=True, method="L-BFGS-B", options={"maxiter": 500})
        return torch.tensor(result.x, dtype=start.dtype, device=start.device)

    def _unflattened(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = zip(self._like.items(), flat.split([like.numel() for like in self._like.values()]), strict=True)
        return {name: piece.view_as(like).to(like) for (name, like), piece in pieces}
