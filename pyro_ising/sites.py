"""Refuse Pyro sites at which a likelihood would give a wrong posterior.

Pyro doesn't tell a distribution whether its site is observed, or which algorithm is scoring it: SVI never calls
a latent site's distribution, it only asks for `log_prob` afterwards. The callers' frames are the one place
where both can be read. If Pyro's internals change, the tests of these refusals fail.
"""

from __future__ import annotations

import inspect
from typing import NoReturn

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to

LATENT_CHOICES = (
    'For latent spins pass likelihood="exact" (small or thin models), "unnormalized" (fixed parameters) or '
    '"estimated" (SVI, with a Persistent sampler), and infer them by enumeration or with HiddenSpinGuide. '
    "If the spins are data, pass them as obs=."
)


class _Spins(constraints.Constraint):
    """Vectors of −1 and +1."""

    is_discrete = True
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value.abs() == 1).all(-1)


spins = _Spins()


@biject_to.register(_Spins)  # type: ignore[untyped-decorator]
@transform_to.register(_Spins)  # type: ignore[untyped-decorator]
def _refuse_continuous_latent(_: _Spins) -> NoReturn:
    raise ValueError(
        f"An Ising site is latent, but NUTS and the autoguides can't move discrete spins. {LATENT_CHOICES}"
    )


def refuse_misuse(likelihood: str) -> None:
    """Raise if an inference algorithm is scoring a site that this likelihood can't serve."""
    if torch.compiler.is_compiling():
        return
    site, algorithms = None, []
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == "pyro.poutine.trace_struct" and site is None:
            site = frame.f_locals.get("site")
        elif module.startswith("pyro.infer.") and module != "pyro.infer.inspect":
            algorithms.append(module)
        frame = frame.f_back
    if likelihood == "estimated" and any(module.startswith("pyro.infer.mcmc") for module in algorithms):
        refuse_estimated()
    if likelihood == "pseudo" and algorithms and site is not None and not site["is_observed"]:
        refuse_latent_pseudolikelihood(site["name"])


def refuse_estimated() -> NoReturn:
    raise ValueError(
        'likelihood="estimated" has the right gradient but not the right value, so MCMC and calibrate can\'t use it. '
        'Use SVI, or likelihood="exact", or "pseudo" for observed spins, or "unnormalized" for fixed parameters.'
    )


def refuse_latent_pseudolikelihood(name: str) -> NoReturn:
    raise ValueError(
        f"The Ising site {name!r} is latent, where the pseudo-likelihood is the wrong model and overstates "
        f"couplings. {LATENT_CHOICES}"
    )
