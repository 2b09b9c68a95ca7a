"""The exchange algorithm (Murray, Ghahramani and MacKay, 2006): MCMC on the true likelihood, without log Z."""

from __future__ import annotations

import math
from typing import Any

import pyro
import torch
from pyro.distributions import MaskedDistribution
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_ising.bayes.auxiliary import exchanged_log_ratios
from pyro_ising.bayes.latents import IS_CALIBRATED, Latents, Model
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.sites.callers import Program
from pyro_ising.distributions.sites.dependence import Dependence
from pyro_ising.distributions.sites.guards import refuse_dependence
from pyro_ising.distributions.sites.views import View, view_at, with_base
from pyro_ising.utils.arguments import require_count

MAX_LATENTS = 1000

_TARGET_ACCEPTANCE = 0.3


class Exchange(MCMCKernel):
    """A Pyro MCMC kernel that gives a model's observed Ising sites their true likelihood, whatever their size.

    Each proposal draws a data set at the proposed parameters, with each site's own sampler, and is as exact as those
    draws. It is a random walk, shaped by the pseudo-likelihood's curvature, so it suits models with few latents.

    With x the data, x' the auxiliary draw and w the unnormalised weight, a move from θ to θ' is accepted with
    probability `min(1, π(θ')·w(x | θ')·w(x' | θ) / (π(θ)·w(x | θ)·w(x' | θ')))`, in which Z has cancelled. θ is the
    latents in unconstrained form, and π their density under the rest of the model.

    Args:
        model: A Pyro model with continuous latents. Its Ising sites may be masked, but not scaled or subsampled.
            Those with `likelihood="exact"` are scored as they are, and only they may depend on a discrete latent.
        steps: Proposals for each draw. By default, as many as there are latents.

    References:
        Sampling from doubly intractable distributions: the ExchangeMCMC algorithm (2020).
        <http://lorenzopacchiardi.me/blog/2020/exchangeMCMC>

    Examples:
        >>> import pyro.distributions as dist
        >>> lattice = Topology.grid(20, 20)
        >>> def model(spins):
        ...     coupling = pyro.sample("coupling", dist.Normal(0.0, 1.0))
        ...     pyro.sample("spins", Ising(lattice, coupling[..., None]), obs=spins)
        >>> mcmc = pyro.infer.MCMC(Exchange(model), 100, disable_progbar=True)
        >>> mcmc.run(Ising(lattice, 0.2).sample())
        >>> bool(0.05 < mcmc.get_samples()["coupling"].mean() < 0.35)
        True
    """

    def __init__(self, model: Model, steps: int | None = None) -> None:
        self.model, self.steps = model, steps if steps is None else require_count("steps", steps)
        # Draws are handed over in the latents' own supports.
        self.transforms: dict[str, Any] = {}
        self._initial: dict[str, Tensor] | None = None

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        refuse_dependence(
            Dependence(Program(self.model, args, kwargs)),
            lambda record: record.view.ising.likelihood != "exact",
            is_exchanged=True,
        )
        self._sites = _Sites()
        self._latents = Latents(self._sites(self.model), args, kwargs)
        size = self._latents.start.numel()
        if size > MAX_LATENTS:
            raise ValueError(f"Exchange is limited to {MAX_LATENTS:,} latents, got {size:,}. Use calibrate.")
        with pyro.validation_enabled(False), torch.enable_grad():
            self._point = self._latents.mode(self._latents.start)
            values, axes = torch.linalg.eigh(torch.autograd.functional.hessian(self._latents.potential, self._point))
        self._shape, self._scale = axes * values.abs().clamp(min=0.1).rsqrt(), 2 * size**-0.5
        if self._initial is None:
            self._initial = self._latents.constrained(self._point)
        else:
            self._point = self._latents.flattened(self._initial)
        self._sites.are_scored = False
        self._potential, self._current = self._evaluate(self._point)
        self._warmup, self._done, self._chances = warmup_steps, 0, list[float]()

    @property
    def initial_params(self) -> dict[str, Tensor] | None:
        return self._initial

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        self._initial = params

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        steps = self.steps or len(self._point)
        acceptance = sum(self._metropolis_step() for _ in range(steps)) / steps
        self._done += 1
        if self._done <= self._warmup:
            self._scale *= math.exp(2 * (acceptance - _TARGET_ACCEPTANCE) / (3 + self._done) ** 0.6)
        else:
            self._chances.append(acceptance)
        return self._latents.constrained(self._point)

    def diagnostics(self) -> dict[str, float]:
        return {"acceptance rate": sum(self._chances) / max(len(self._chances), 1)}

    def cleanup(self) -> None:
        self._initial = None

    def _metropolis_step(self) -> float:
        point = self._point + self._scale * self._shape @ torch.randn_like(self._point)
        potential, sites = self._evaluate(point)
        log_ratio = self._potential - potential
        if math.isfinite(log_ratio):
            for name, view in sites.items():
                ratios = exchanged_log_ratios(self._current[name].ising, view.ising, view.site["value"])
                log_ratio += float(ratios.where(view.weights.to(ratios.device) > 0, 0).sum())
        acceptance = math.exp(min(log_ratio, 0)) if math.isfinite(log_ratio) else 0.0
        if torch.rand((), device="cpu") < acceptance:
            self._point, self._potential, self._current = point, potential, sites
        return acceptance

    @torch.no_grad()
    def _evaluate(self, point: Tensor) -> tuple[float, dict[str, View]]:
        return float(self._latents.potential(point)), dict(self._sites.found)


class _Sites(Messenger):
    """Records the observed Ising sites. Scores them by pseudo-likelihood while the mode is sought, and then not."""

    def __init__(self) -> None:
        super().__init__()
        self.are_scored = True
        self.found: dict[str, View] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if msg["infer"].get(IS_CALIBRATED):
            raise ValueError("Exchange gives the true likelihood by itself. Pass it the model without calibrate.")
        if (view := view_at(msg)) is None or not msg["is_observed"] or view.ising.likelihood == "exact":
            return
        if (torch.as_tensor(msg["scale"]) != 1).any():
            raise ValueError(f"Exchange needs the Ising site {msg['name']!r} neither scaled nor subsampled.")
        self.found[msg["name"]], ising = view, view.ising
        pseudo = Ising(ising.topology, *ising.unexpanded_parameters, validate_args=False).expand(ising.batch_shape)
        msg["fn"] = with_base(msg["fn"], pseudo if self.are_scored else MaskedDistribution(pseudo, False))
