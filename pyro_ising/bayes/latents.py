"""A Pyro model's continuous latents as one unconstrained vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pyro.infer.autoguide.initialization import init_to_median
from pyro.infer.mcmc.util import initialize_model
from torch import Tensor

from pyro_ising.distribution import Ising

Model = Callable[..., Any]


def ising_at(site: Any) -> Ising | None:
    """The Ising distribution at a sample site, under any wrappers."""
    distribution = site["fn"]
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return distribution if isinstance(distribution, Ising) else None


class Latents:
    """A model's density as a function of that vector.

    Attributes:
        start: The priors' medians.
    """

    def __init__(self, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with torch.enable_grad():
            self._like, self._potential, self._transforms, _ = initialize_model(
                model, args, kwargs, init_strategy=init_to_median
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
            point = torch.tensor(values).to(start).requires_grad_()
            value = self.potential(point)
            (gradient,) = torch.autograd.grad(value, point)
            # A finite wall, which the line search can back away from.
            return value.nan_to_num(1e30, 1e30).item(), gradient.nan_to_num(0, 0, 0).double().cpu().numpy()

        first = start.detach().double().cpu().numpy()
        result = minimize(evaluate, first, jac=True, method="L-BFGS-B", options={"maxiter": 500})
        return torch.tensor(result.x).to(start)

    def _unflattened(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = zip(self._like.items(), flat.split([like.numel() for like in self._like.values()]), strict=True)
        return {name: piece.view_as(like).to(like) for (name, like), piece in pieces}
