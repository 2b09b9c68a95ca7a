"""`posterior`: choose a method, warm its chains up, and run them until they pass their diagnostics."""

from __future__ import annotations

import math
from collections.abc import Hashable
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

from pyro_ising.bayes import priors
from pyro_ising.bayes.chains import Chains
from pyro_ising.bayes.convergence import Diagnostics
from pyro_ising.bayes.laplace import posterior_mode
from pyro_ising.bayes.mixtures import Spikes, mixture_of
from pyro_ising.bayes.posterior_draws import Posterior
from pyro_ising.bayes.starting import Start
from pyro_ising.bayes.tempered import tempered
from pyro_ising.bayes.variational import precision_entries
from pyro_ising.data.dataset import Dataset
from pyro_ising.data.reading import FITTED_WIDTH, TIED_WIDTH, read_dataset, require_rows
from pyro_ising.data.rows import RowOptions
from pyro_ising.data.simulation import one_row_each
from pyro_ising.estimation.boltzmann import is_affordable
from pyro_ising.estimation.conditionals import DENSE_LIMIT, Conditionals
from pyro_ising.estimation.likelihood import exact_nanoseconds, require_exact_reach
from pyro_ising.estimation.observed_terms import require_observed_transitions
from pyro_ising.estimation.offset_bias import require_little_bias, require_little_inflation
from pyro_ising.estimation.resemblance import Gap, measure_gap
from pyro_ising.exact.plan import is_cheap
from pyro_ising.families.binary import BINARY, FamilyLike, require_binary
from pyro_ising.families.levels import Missing
from pyro_ising.graphs.columns import Data
from pyro_ising.graphs.topology import TopologyLike
from pyro_ising.sampling.sampler import MixingError
from pyro_ising.utils.arguments import require_choice, require_count
from pyro_ising.utils.modes import plain_modes
from pyro_ising.utils.progress import progress

Method: TypeAlias = Literal["auto", "exact", "calibrated", "exchange", "variational", "laplace"]

MAX_PARAMETERS = 4096
MAX_PRECISION_ENTRIES = 100_000_000

_BEARABLE_NANOSECONDS = 4e7  # for one exact log Z of all the chains, where the pseudo-likelihood has failed
_CHEAP_ENUMERATION_NANOSECONDS = 2e6
_HOPELESS_GAP = 1.0  # of the pilot's model, past which the chains on the pseudo-likelihood aren't run
_MANY_PARAMETERS = 500  # from here on a chain costs more than the calls that chains share
_LEAST_RECORDS = 125
_MOST_THINNING = 32


@plain_modes()
@torch.no_grad()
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
    clusters: Data = None,
    serial: bool | None = None,
    counts: bool | None = None,
    min_sum: int | None = None,
    max_sum: int | None = None,
    row_effects: bool = False,
    lags: int = 0,
    positive: Hashable = None,
    missing: Missing = None,
    family: FamilyLike = "binary",
    field_scale: float = 2.0,
    effort: float = 1.0,
) -> Posterior:
    """Draw couplings and fields from their posterior, with error bars that cover.

    The law is `p(J, h | data) ∝ p(data | J, h)·prior(J)·Π_v Normal(h_v | 0, field_scale)`. The methods differ in what
    stands for the first factor, whose log Z is out of reach in a large model.

    The chains run until they pass their diagnostics, or warn that they haven't. Missing cells are imputed as they go.

    Args:
        prior: On the couplings: `priors.Normal()` by default, or `Laplace`, `Horseshoe` or `SpikeAndSlab`.
        draws: How many to keep.
        method: `"exact"`, the true likelihood by variable elimination; `"calibrated"`, the pseudo-likelihood with the
            sandwich's spread; `"exchange"`, the true likelihood by auxiliary draws, for few parameters;
            `"variational"`, a Gaussian in place of the pseudo-likelihood, for large models; or `"laplace"`, one in
            place of the true likelihood. `"auto"` is exact where that is cheap, and otherwise calibrated. If its
            model's draws then don't resemble the rows, it goes on to `"exact"`, or beyond its reach to `"laplace"`.
        field_scale: The standard deviation of the normal prior on fields, and on slopes per standard deviation of
            their covariates.
        effort: A factor on how long the chains may run.

    The other arguments are those of `fit`.

    References:
        Cooley, Davison and Ribatet. Bayesian inference from composite likelihoods, with an application to spatial
        extremes. arXiv:0911.5357.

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
    given = read_dataset(
        data,
        topology,
        weights=weights,
        covariates=covariates,
        clusters=clusters,
        options=RowOptions(serial, counts, missing, min_sum, max_sum, row_effects, lags),
        positive=positive,
        family=family,
        width=TIED_WIDTH if tied else FITTED_WIDTH,
    )
    dataset = _checked(given, tied).to("cpu")
    conditionals = Conditionals.of(dataset, tied=tied, field=field)
    count = 8 if conditionals.size < _MANY_PARAMETERS else 4
    chosen = _choose(method, conditionals, count)
    mixture = mixture_of(prior, conditionals, count)
    if dataset.rows.are_independent and not (dataset.lags and dataset.is_incomplete):
        rows = one_row_each(dataset)[0] if chosen == "exchange" else dataset.compressed()
        start = Start(conditionals.with_data(rows), mixture, field_scale, chosen)
    else:
        likelihood = tempered(conditionals)
        start = Start(likelihood.conditionals, mixture, field_scale, chosen, likelihood.factors)
    most = math.ceil(effort * _MOST_THINNING * (4 if chosen == "exchange" else 1))
    run = _sampled(start, max(math.ceil(draws / count), _LEAST_RECORDS), most, method == "auto")
    if dataset.has_row_effects:
        require_little_inflation(conditionals, run.point)
    return Posterior(
        given,
        conditionals.design,
        run.records,
        draws,
        run.diagnostics,
        point=run.point[0],
        method="exact"
        if dataset.lags and run.method == "calibrated" and start.variance_factors is None
        else run.method,
        prior=prior,
        prior_inclusion=mixture.inclusion if isinstance(mixture, Spikes) else None,
        positive=positive,
        failed_check=run.failed_check,
        is_stranded=run.is_stranded,
    ).warned()


class _Run(NamedTuple):
    method: str
    records: Tensor
    diagnostics: Diagnostics
    point: Tensor
    failed_check: Gap | None = None
    is_stranded: bool = False


def _sampled(start: Start, length: int, most_thinning: int, is_default: bool) -> _Run:
    """Run the chosen method. If that is the default and its model fails the check, run one on the true likelihood."""

    def run_of(method: str, chains: Chains) -> _Run:
        records, diagnostics = _run(chains, length, most_thinning)
        return _Run(method, records, diagnostics, _point_estimate(chains, records)[None])

    if start.method == "laplace":
        return _with_sound_point(start, run_of("laplace", start.from_likelihood("laplace")))
    if not (is_default and start.method == "calibrated"):
        run = run_of(start.method, start.from_pseudolikelihood())
        return _with_sound_point(start, run) if is_default or start.method == "variational" else run
    first, gap = None, _failure(start, start.pilot.gaussian.centre)
    if gap is None or gap.size < _HOPELESS_GAP:
        first = run_of("calibrated", start.from_pseudolikelihood())
        if (gap := _failure(start, first.point)) is None:
            return first
    is_bearable = exact_nanoseconds(start.conditionals, len(start.mixture.latent)) <= _BEARABLE_NANOSECONDS
    with suppress(MixingError):
        if is_affordable(start.conditionals):
            method = "exact" if is_bearable else "laplace"
            return _with_sound_point(start, run_of(method, start.from_likelihood(method)))._replace(failed_check=gap)
    first = first or run_of("calibrated", start.from_pseudolikelihood())
    return first._replace(failed_check=gap, is_stranded=True)


def _failure(start: Start, theta: Tensor) -> Gap | None:
    gap = measure_gap(start.conditionals, theta)
    return gap if gap and gap.is_too_wide else None


def _with_sound_point(start: Start, run: _Run) -> _Run:
    """The mean of models that reproduce the data needn't be one itself. The mode on the same terms then stands in."""
    if (gap := _failure(start, run.point)) is None:
        return run
    variances, design = start.variances(), start.conditionals.design
    if isinstance(start.mixture, Spikes):
        design.split(variances).couplings[:] = start.mixture.slab[0] * (design.split(run.point).couplings != 0)
    with suppress(MixingError):
        if is_affordable(start.conditionals):
            point = posterior_mode(start.conditionals, variances, run.point)
            return run._replace(point=point, failed_check=gap if run.method == "variational" else None)
    return run._replace(failed_check=gap, is_stranded=True)


def _checked(data: Dataset, tied: bool) -> Dataset:
    if data.batch_shape:
        raise ValueError(f"posterior takes one data set, got a batch of shape {tuple(data.batch_shape)}. Loop over it.")
    if not data.topology.num_terms:
        raise ValueError("topology has no terms to put a prior on.")
    if not tied:
        require_rows(data)
    return data


def _choose(method: Method, conditionals: Conditionals, chains: int) -> str:
    design = conditionals.design
    if design.lags:
        # The conditionals' product is the likelihood, which leaves nothing to calibrate.
        require_choice("With lags, method", method, ("auto", "exact", "variational"))
        require_observed_transitions(conditionals.data)
        method = "variational" if method == "variational" else "calibrated"
    if conditionals.data.has_row_effects:
        require_choice("With row_effects, method", method, ("auto", "calibrated"))
        require_little_bias(design.graph, conditionals.data)
        method = "calibrated"
    if method in ("exact", "exchange", "laplace"):
        require_binary(conditionals.family, f"method={method!r}")
    are_independent = conditionals.data.rows.are_independent
    if method == "exchange" and (conditionals.data.sum_range or not are_independent):
        cause = conditionals.data.rows.causes() or "a range of sums"
        raise ValueError(f'method="exchange" is for a plain sample of independent rows, but these have {cause}.')
    if method == "variational":
        if (entries := precision_entries(design)) > MAX_PRECISION_ENTRIES:
            raise ValueError(
                f'method="variational" is limited to {MAX_PRECISION_ENTRIES:,} pairs of parameters that share a node, '
                f"got {entries:,}. Pass a topology with fewer terms."
            )
        return method
    if design.size > (limit := DENSE_LIMIT if method == "laplace" else MAX_PARAMETERS):
        raise ValueError(
            f"method={method!r} is limited to {limit:,} parameters, got {design.size:,}. "
            'Use method="variational", or a topology with fewer terms.'
        )
    if method == "exact":
        require_exact_reach(conditionals)
    if method != "auto":
        return method
    is_exact = (
        are_independent and conditionals.family == BINARY and is_cheap(design.graph, chains * conditionals.num_sets)
    )
    if conditionals.data.sum_range:
        is_exact &= exact_nanoseconds(conditionals, chains) < _CHEAP_ENUMERATION_NANOSECONDS
    return "exact" if is_exact else "calibrated"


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
    design, draws = chains.design, records.flatten(0, 1)
    mean, included = draws.mean(0, keepdim=True), (design.split(draws).couplings != 0).double().mean(0)
    mean_couplings = design.split(mean).couplings
    couplings = torch.where(included > 0.5, mean_couplings / included, 0)
    point = mean + chains.collapsed.follow(couplings - mean_couplings)
    return design.join(couplings, design.split(point).fields)[0]
