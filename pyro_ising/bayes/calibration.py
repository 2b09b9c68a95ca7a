"""Calibrate the pseudo-likelihood sites of a user's own Pyro model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NoReturn

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_ising.bayes.adjustment import Adjustment, padded_parameters
from pyro_ising.bayes.agreement import Disagreement, find_disagreement
from pyro_ising.bayes.completed import Completed, SummedOut, draw_completions
from pyro_ising.bayes.latents import IS_CALIBRATED, Latents, Model, refuse_strays, starting_trace
from pyro_ising.distributions.ising import Ising
from pyro_ising.distributions.sites.callers import Program
from pyro_ising.distributions.sites.default import (
    Scorer,
    calibrates,
    is_affordably_exact,
    is_cheaply_exact,
    refuse_calibration,
)
from pyro_ising.distributions.sites.dependence import Chosen, Dependence
from pyro_ising.distributions.sites.guards import refuse_dependence, refuse_estimated
from pyro_ising.distributions.sites.probe import Record
from pyro_ising.distributions.sites.views import View, base_of, subsampling, view_at, with_base
from pyro_ising.sampling.sampler import MixingError
from pyro_ising.utils.devices import common_device, device_for_doubles
from pyro_ising.utils.modes import plain_modes
from pyro_ising.utils.tensors import holds, shape_of

MAX_LATENTS = 20_000
MAX_JACOBIAN_ENTRIES = 200_000_000

_MOST_IMPUTATIONS = 30


def calibrate(model: Model, *args: Any, **kwargs: Any) -> Model:
    """The same model, with its pseudo-likelihood sites adjusted so that its posterior has the right spread.

    A posterior on the raw pseudo-likelihood is too narrow. This finds the mode, estimates the sandwich there, and
    rescales each direction in which the latents move an Ising site's parameters. It holds for many rows or one
    network, and for parameters that are any smooth function of the latents. It is a large-sample correction, and
    doesn't make the model's density a likelihood, so don't compare models by it.

    The site is scored at `peak + C·(parameters − peak)`, with `Cᵀ·H·C = H·V⁻¹·H`. H is the log pseudo-likelihood's
    curvature at its peak, and V the covariance of its gradient.

    The data may have NaN for missing cells. They are imputed from the model, and the spread allows for them.

    Pyro's MCMC does this by itself for sites that name no likelihood. Call it for SVI, or for a named `"pseudo"`.

    Args:
        model: A Pyro model whose Ising sites are observed, and not subsampled.
        *args: What the model is called with. The result is for these data alone.
        **kwargs: Likewise.

    Returns:
        A model for NUTS or a full-rank guide. Sites that are left unobserved draw from the unadjusted distribution.

    Raises:
        ValueError: If scores under different parameters compete, as in a mixture, or a pseudo-likelihood enters the
            density outside an Ising site, as in `pyro.factor`.

    References:
        Cooley, Davison and Ribatet. Bayesian inference from composite likelihoods, with an application to spatial
        extremes. arXiv:0911.5357.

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
    with poutine.block(), pyro.validation_enabled(False):
        calibrated = _calibrated(Program(model, args, kwargs), by_default=False)
    return calibrated if calibrated.names else model


class _Calibrated:
    """A model with stand-ins at some of its Ising sites."""

    # For those that were saved without any.
    completions: Mapping[str, Tensor] = MappingProxyType({})
    exact: frozenset[str] = frozenset()

    def __init__(self, model: Model, exact: frozenset[str]) -> None:
        self.model, self.exact, self.completions = model, exact, {}
        self.sites: dict[str, tuple[Tensor, Adjustment]] = {}

    @property
    def names(self) -> frozenset[str]:
        return self.exact.union(self.sites, self.completions)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _StandIn(self):
            return self.model(*args, **kwargs)

    def stand_in(self, name: str, ising: Ising, value: Tensor) -> TorchDistribution:
        if name in self.exact:
            return SummedOut(ising)
        if name in self.sites:
            data, adjustment = self.sites[name]
            if shape_of(value) != shape_of(data) or holds(value.nan_to_num() == data.nan_to_num()) is False:
                raise ValueError(
                    f"The site {name!r} has other data than it was calibrated for. Call calibrate with the new data."
                )
            ising = adjustment(ising)
        return Completed(ising, self.completions[name]) if name in self.completions else ising

    def score(self, name: str, ising: Ising, value: Tensor) -> Tensor:
        if name not in self.sites and name not in self.exact:
            refuse_calibration(f"The Ising at {name!r} is inside another distribution, or isn't there in every run.")
        return self.stand_in(name, ising, value).log_prob(value)

    def impute(self, views: Mapping[str, View]) -> None:
        incomplete = {name: view for name, view in views.items() if view.site["value"].isnan().any()}
        self.completions = {name: draw_completions(view.ising, view.site["value"]) for name, view in incomplete.items()}


class _StandIn(Messenger):
    def __init__(self, calibrated: _Calibrated) -> None:
        super().__init__()
        self.calibrated, self.names = calibrated, calibrated.names

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.names and msg["is_observed"]:
            msg["fn"] = with_base(msg["fn"], self.calibrated.stand_in(msg["name"], base_of(msg["fn"]), msg["value"]))
            msg["infer"][IS_CALIBRATED] = True


@calibrates
def _for_mcmc(program: Program) -> Scorer:
    try:
        return _calibrated(program, by_default=True).score
    except MixingError as error:
        raise ValueError(
            f"MCMC calibrates the pseudo-likelihood on rows simulated at the mode, and that failed. {error} Otherwise "
            'pass likelihood="exact" for a small or thin model, or likelihood="pseudo" for the raw posterior.'
        ) from error


@torch.enable_grad()
def _calibrated(program: Program, *, by_default: bool) -> _Calibrated:
    """`by_default`, as MCMC asks for it, sites that name a likelihood are left alone, and cheap ones are exact."""
    model, args, kwargs, _ = program
    trace = starting_trace(model, args, kwargs)
    views, exact = _sites_to_mend(program, trace, by_default)
    calibrated = _Calibrated(model, exact)
    calibrated.impute(views)
    if not views:
        refuse_strays(calibrated, trace)
        return calibrated
    for name, view in views.items():
        if subsampling(view.site) > 1:
            refuse_calibration(f"It needs all the rows at {name!r}, but its plate is subsampled.")

    def impute_at(point: Tensor) -> dict[str, View]:
        nodes = poutine.trace(poutine.condition(model, latents.constrained(point))).get_trace(*args, **kwargs).nodes
        calibrated.impute(found := {name: view for name in views if (view := view_at(nodes[name]))})
        return found

    latents = Latents(calibrated, args, kwargs)
    mode, previous = latents.mode(latents.start), math.inf
    # Stochastic EM, until noise dominates its gains. The adjustment's Newton step goes the rest of the way.
    for _ in range(_MOST_IMPUTATIONS if calibrated.completions else 0):
        impute_at(mode)
        before, mode = latents.potential(mode).item(), latents.mode(mode)
        if (gain := before - latents.potential(mode).item()) >= previous:
            break
        previous = gain
    for name, view in impute_at(mode.requires_grad_()).items():
        ising, data, weights = view.ising, view.site["value"], view.weights.detach()
        shape = torch.broadcast_shapes(ising.batch_shape, data.shape[:-1], weights.shape)
        jacobian = _jacobian(name, padded_parameters(ising, len(shape)), mode)
        scored = calibrated.completions.get(name, data.expand(1, *shape, -1))
        adjustment, disagreement = _adjusted(ising, jacobian, (data, scored, weights.expand(shape)), by_default)
        calibrated.sites[name] = data.detach().clone(), adjustment
        if disagreement:
            if is_affordably_exact(ising, data):
                calibrated.exact |= {name}
            elif disagreement.is_gross:
                _refuse_disagreement(name, disagreement.size)
    return calibrated


@plain_modes()
def _adjusted(
    ising: Ising, jacobian: tuple[Tensor, ...], rows: tuple[Tensor, Tensor, Tensor], is_checked: bool
) -> tuple[Adjustment, Disagreement | None]:
    """`rows` is the data, their completions and their weights, which may be on any devices."""
    device = device_for_doubles(common_device(ising.field, *rows))
    there, (data, scored, weights) = ising.to(device), (part.to(device) for part in rows)
    adjustment = Adjustment.at(there, tuple(part.to(device) for part in jacobian), data, scored, weights.double())
    disagreement = find_disagreement(there, adjustment, scored[0], weights.double()) if is_checked else None
    return adjustment.to(ising.field.device), disagreement


def _refuse_disagreement(name: str, size: float) -> NoReturn:
    raise ValueError(
        f"Draws from the pseudo-likelihood's estimate differ from the rows at {name!r} by {size:.2g} standard "
        "deviations, so a posterior around it would be wrong. The choices are posterior(table) for the standard "
        'models, likelihood="exact" for a small or thin model with complete rows, Exchange(model) for a few latents '
        'above complete rows, and calibrate(model, *args) or likelihood="pseudo" to keep that estimate.'
    )


def _sites_to_mend(program: Program, trace: Any, by_default: bool) -> tuple[dict[str, View], frozenset[str]]:
    """The sites to adjust, and the names of those to score exactly."""
    dependence, views, exact = Dependence(program), {}, set()
    for name, site in trace.nodes.items():
        if (view := view_at(site)) is None or site["infer"].get(IS_CALIBRATED):
            continue
        ising, data = view.ising, site["value"]
        if ising.likelihood == "estimated":
            refuse_estimated()
        if by_default and not ising.has_default_likelihood:
            continue
        if by_default and is_cheaply_exact(ising, data):
            exact.add(name)
        elif ising.likelihood == "pseudo":
            views[name] = view
        elif ising.likelihood == "exact" and data.isnan().any():
            # Summing the missing cells out can take a log Z for each row, so it is kept for where scores compete.
            if dependence.discrete_parent(at := _at(name)) or dependence.local_parent(at):
                exact.add(name)
            else:
                views[name] = view

    def is_unnormalised(record: Record) -> bool:
        return record.view.ising.likelihood != "exact" and record.view.site["name"] not in exact

    refuse_dependence(dependence, is_unnormalised)
    return views, frozenset(exact)


def _at(name: str) -> Chosen:
    return lambda record: record.view.site["name"] == name


def _jacobian(name: str, parameters: tuple[Tensor, ...], latents: Tensor) -> tuple[Tensor, ...]:
    """For each parameter `(*shape, columns)`, with a column for each latent that moves any of them.

    A column is the derivative of a backward pass in its input.
    """
    flat = torch.cat([part.flatten() for part in parameters])
    columns = flat.new_zeros(len(flat), 0)
    if flat.requires_grad:
        probe = torch.rand(len(flat), generator=torch.Generator().manual_seed(0), device="cpu").to(flat)
        (pulled,) = torch.autograd.grad(
            flat, latents, probe.requires_grad_(), create_graph=True, materialize_grads=True
        )
        moving = pulled[pulled != 0]
        if len(moving) > MAX_LATENTS or len(moving) * len(flat) > MAX_JACOBIAN_ENTRIES:
            refuse_calibration(
                f"It is limited to {MAX_LATENTS:,} latents above a site, and {MAX_JACOBIAN_ENTRIES:,} for their number "
                f"times that of its parameters. {name!r} has {len(flat):,} parameters and {len(moving):,} latents."
            )
        if len(moving):
            columns = torch.stack([torch.autograd.grad(entry, probe, retain_graph=True)[0] for entry in moving], -1)
    pieces = zip(columns.split([part.numel() for part in parameters]), parameters, strict=True)
    return tuple(piece.view(*part.shape, columns.shape[1]) for piece, part in pieces)
