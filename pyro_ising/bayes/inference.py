"""`posterior`: choose a method, warm its chains up, and run them until they pass their diagnostics."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from pyro_ising import exact
from pyro_ising.bayes import priors
from pyro_ising.bayes.chains import Chains, CorrectedChains, GaussianChains
from pyro_ising.bayes.convergence import Diagnostics
from pyro_ising.bayes.mixtures import Mixture, Spikes, mixture_of
from pyro_ising.bayes.result import Posterior
from pyro_ising.bayes.targets import Calibrated, Exact, Exchanged
from pyro_ising.bayes.variational import Variational, precision_entries
from pyro_ising.learning.dataset import Dataset
from pyro_ising.learning.design import Design
from pyro_ising.learning.estimation import starting_point
from pyro_ising.learning.missing import completed_for_selection
from pyro_ising.learning.objective import PseudoLikelihood
from pyro_ising.learning.reading import read_dataset
from pyro_ising.learning.recipe import require_rows
from pyro_ising.learning.simulation import one_row_each
from pyro_ising.learning.solver import Penalty, minimise
from pyro_ising.progress import progress
from pyro_ising.spins import Data
from pyro_ising.topology import TopologyLike
from pyro_ising.validation import require_choice, require_count

Method: TypeAlias = Literal["auto", "exact", "calibrated", "exchange", "variational"]

MAX_PARAMETERS = 4096
MAX_PRECISION_ENTRIES = 100_000_000

_TARGETS: dict[str, type[Exact | Calibrated | Exchanged]] = {
    "exact": Exact,
    "calibrated": Calibrated,
    "exchange": Exchanged,
}
_CHEAP_NANOSECONDS = 2e6  # for one exact log Z of all the chains
_MANY_PARAMETERS = 500  # from here on a chain costs more than the calls that chains share
_LEAST_RECORDS = 125
_PILOT_ITERATIONS, _PILOT_DRAWS = 24, 32
_WARM_UP = 60
_MOST_THINNING = 32


def posterior(
    data: Data,
    topology: TopologyLike | None = None,
    *,
    prior: priors.Prior | None = None,
    draws: int = 1000,
    method: Method = "auto",
    tied: bool = False,
    field: bool = True,
    covariates: Data = None,
    weights: Data = None,
    positive: Hashable = None,
    field_scale: float = 2.0,
    effort: float = 1.0,
) -> Posterior:
    """Draw couplings and fields from their posterior, with error bars that cover.

    The chains run until they pass their diagnostics, or warn that they haven't. Missing cells are imputed as they go.

    Args:
        prior: On the couplings: `priors.Normal()` by default, or `Laplace`, `Horseshoe` or `SpikeAndSlab`.
        draws: How many to keep.
        method: `"exact"`, the true likelihood by variable elimination; `"calibrated"`, the pseudo-likelihood with the
            sandwich's spread; `"exchange"`, the true likelihood by auxiliary draws, for few parameters; or
            `"variational"`, a Gaussian in place of the likelihood, for large models. `"auto"` is exact where that
            is cheap, and otherwise calibrated.
        field_scale: The standard deviation of the normal prior on fields, and on slopes per standard deviation of
            their covariates.
        effort: A factor on how long the chains may run.

    The other arguments are those of `fit`.

    Examples:
        >>> data = Ising(Topology.grid(1, 4), 0.5).sample((1000,))
        >>> post = posterior(data, prior=priors.SpikeAndSlab())
        >>> post.coupling.shape, post.model.topology.terms
        (torch.Size([1000, 6]), ((0, 1), (1, 2), (2, 3)))
    """
    require_choice("method", method, get_args(Method))
    draws = require_count("draws", draws)
    if not (0 < field_scale < math.inf and 0 < effort < math.inf):
        raise ValueError(f"field_scale and effort must be positive, got {field_scale!r} and {effort!r}.")
    prior = priors.Normal() if prior is None else prior
    # The exact likelihood takes gradients of its own, whatever mode the caller is in.
    with torch.inference_mode(False), torch.no_grad():
        given = read_dataset(data, topology, weights=weights, covariates=covariates, positive=positive)
        dataset = _checked(given, tied).to("cpu")
        design = Design.of(dataset, tied=tied, field=field)
        count = 8 if design.size < _MANY_PARAMETERS else 4
        chosen = _choose(method, design, count)
        mixture = mixture_of(prior, design, count)
        rows = one_row_each(dataset)[0] if chosen == "exchange" else dataset.compressed()
        chains = _warmed_up(chosen, design.with_covariates(rows), rows, mixture, field_scale)
        most = math.ceil(effort * _MOST_THINNING * (4 if chosen == "exchange" else 1))
        records, diagnostics = _run(chains, max(math.ceil(draws / count), _LEAST_RECORDS), most)
        return Posterior(
            given,
            design,
            records,
            draws,
            diagnostics,
            point=_point_estimate(chains, records),
            method=chosen,
            prior=prior,
            prior_inclusion=mixture.inclusion if isinstance(mixture, Spikes) else None,
            positive=positive,
        ).warned()


def _checked(data: Dataset, tied: bool) -> Dataset:
    if data.batch_shape:
        raise ValueError(f"posterior takes one data set, got a batch of shape {tuple(data.batch_shape)}. Loop over it.")
    if not data.topology.num_terms:
        raise ValueError("topology has no terms to put a prior on.")
    if not tied:
        require_rows(data)
    return data


def _choose(method: Method, design: Design, chains: int) -> str:
    if method == "variational":
        if (entries := precision_entries(design)) > MAX_PRECISION_ENTRIES:
            raise ValueError(
                f'method="variational" is limited to {MAX_PRECISION_ENTRIES:,} pairs of parameters that share a node, '
                f"got {entries:,}. Pass a topology with fewer terms."
            )
        return method
    if design.size > MAX_PARAMETERS:
        raise ValueError(
            f"method={method!r} is limited to {MAX_PARAMETERS:,} parameters, got {design.size:,}. "
            'Use method="variational", or a topology with fewer terms.'
        )
    if method == "exact":
        exact.require_plan(design.graph)
    if method != "auto":
        return method
    plan = exact.find_plan(design.graph) if design.graph.num_nodes <= 200 else None
    is_cheap = plan is not None and plan.nanoseconds(chains * len(design.features), 0) <= _CHEAP_NANOSECONDS
    return "exact" if is_cheap else "calibrated"


def _warmed_up(method: str, design: Design, data: Dataset, mixture: Mixture, field_scale: float) -> Chains:
    """Every method starts from the variational fit, which starts from the mode under a normal prior."""
    completed = completed_for_selection(design, data)
    if method != "variational":
        # These chains impute for themselves, so the Gaussian that guides them is that of complete rows.
        completed = replace(completed, source=None)
    pseudo = PseudoLikelihood(design.with_covariates(completed), completed)
    independent, count = starting_point(design, data)[0], design.num_couplings
    ridge = torch.full_like(independent, field_scale**-2)
    ridge[:, :count] = design.orders / mixture.slab[0] / (mixture.inclusion if isinstance(mixture, Spikes) else 1)
    mode = minimise(pseudo, independent, Penalty(ridge, torch.ones_like(ridge, dtype=torch.bool)), slack=100).theta
    gaussian, theta = Variational(pseudo, mode), mode.repeat(len(mixture.latent), 1)
    for _ in progress(range(6 if method == "variational" else 3), "Approximating the posterior"):
        pilot, visited = GaussianChains(design, mixture, theta, gaussian, field_scale), list[Tensor]()
        pilot.warm_up(_PILOT_ITERATIONS)
        while len(visited) * len(theta) < _PILOT_DRAWS:
            pilot.warm_up(2)
            visited.append(pilot.theta)
        gaussian, theta = Variational(pseudo, torch.cat(visited), gaussian), pilot.theta
    chains: Chains
    if method == "variational":
        chains = GaussianChains(design, mixture, theta, gaussian, field_scale)
    else:
        target = _TARGETS[method](design, gaussian, completed)
        chains = CorrectedChains(design, mixture, theta, data, target, field_scale)
    chains.warm_up(_WARM_UP * (5 if method == "exchange" else 1))
    return chains


def _run(chains: Chains, length: int, most_thinning: int) -> tuple[Tensor, Diagnostics]:
    """Records `(chains, length, size)`. Until they pass, the run doubles in length and keeps every other one."""

    def record(thinning: int) -> Tensor:
        states = []
        for _ in progress(range(length), "Sampling the posterior"):
            for _ in range(thinning):
                chains.step()
            states.append(chains.theta)
        return torch.stack(states, 1)

    records, thinning = record(1), 1
    while not (diagnostics := Diagnostics.of(chains.design.in_raw_units(records))).passed and thinning < most_thinning:
        records = torch.cat([records, record(thinning)], 1)[:, 1::2].contiguous()
        thinning *= 2
    return records, diagnostics


def _point_estimate(chains: Chains, records: Tensor) -> Tensor:
    """The mean, given that the terms which most draws include are present and the others absent."""
    draws, count = records.flatten(0, 1), chains.design.num_couplings
    mean, included = draws.mean(0, keepdim=True), (draws[:, :count] != 0).double().mean(0)
    couplings = torch.where(included > 0.5, mean[:, :count] / included, 0)
    point = mean + chains.collapsed.follow(couplings - mean[:, :count])
    return torch.cat([couplings[0], point[0, count:]])
