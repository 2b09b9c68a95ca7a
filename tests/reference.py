"""Brute force and closed forms, written without the package's own mathematics."""

import itertools
import math

import numpy as np
import torch
from scipy import stats

from pyro_ising import Ising, Topology

# The chance that a correct sampler fails one test.
LEVEL = 1e-4


def states(n):
    return torch.tensor(list(itertools.product([-1.0, 1.0], repeat=n)), dtype=torch.float64)


def products(topology, x):
    columns = [x[..., [topology.nodes.index(node) for node in term]].prod(-1) for term in topology.terms]
    return torch.stack(columns, -1) if columns else x[..., :0]


def log_weight(ising, x):
    x = x.double()
    return (ising.field.double() * x).sum(-1) + (ising.coupling.double() * products(ising.topology, x)).sum(-1)


def log_pseudolikelihood(ising, x):
    flips = 1 - 2 * torch.eye(x.shape[-1], dtype=x.dtype)
    here = log_weight(ising, x)
    return sum(here - torch.logaddexp(here, log_weight(ising, x * flip)) for flip in flips)


def law(ising, given=None):
    """The probability of each of `states`, for an unbatched model."""
    x = states(ising.topology.num_nodes)
    weights = log_weight(ising, x)
    if given is not None:
        weights = weights.masked_fill((x * given < 0).any(-1), -math.inf)
    return weights.softmax(0)


def exact_draws(ising, *shape):
    chosen = torch.multinomial(law(ising), math.prod(shape), replacement=True)
    return states(ising.topology.num_nodes)[chosen].view(*shape, -1)


def one_of(ising, index):
    return Ising(ising.topology, ising.coupling[index], ising.field[index])


def assert_counts(counts, probabilities):
    counts, expected = np.asarray(counts, float), np.asarray(probabilities) * float(sum(counts))
    assert counts[expected == 0].sum() == 0
    order = np.argsort(expected)
    pooled = max(int((expected < 10).sum()), int(np.searchsorted(expected[order].cumsum(), 10)) + 1)
    cells = [np.append(values[order][pooled:], values[order][:pooled].sum()) for values in (counts, expected)]
    assert len(cells[0]) > 1
    assert stats.chisquare(*cells).pvalue > LEVEL


def assert_law(draws, probabilities):
    n = draws.shape[-1]
    assert (draws.abs() == 1).all()
    codes = ((draws.reshape(-1, n) > 0).long() << torch.arange(n - 1, -1, -1)).sum(-1)
    assert_counts(codes.bincount(minlength=2**n).numpy(), probabilities.numpy())


def assert_mean(values, expected):
    """Independent values along the first axis have this mean, within Monte Carlo error."""
    values = values.double()
    critical = stats.t.isf(LEVEL / 2 / values[0].numel(), len(values) - 1)
    error = values.std(0) / math.sqrt(len(values))
    assert ((values.mean(0) - expected).abs() <= critical * error + 1e-9).all(), (values.mean(0), expected)


def assert_rate(hits, trials, rate):
    assert stats.binomtest(int(hits), trials, rate).pvalue > LEVEL, f"{hits} of {trials}"


def random_topology(n, counts):
    """`counts[order]` random terms of each order, in shuffled order."""
    terms = []
    for order, count in counts.items():
        candidates = list(itertools.combinations(range(n), order))
        terms += [candidates[index] for index in torch.randperm(len(candidates))[:count]]
    shuffled = [terms[index] for index in torch.randperm(len(terms))]
    return Topology(n, [tuple(term[slot] for slot in torch.randperm(len(term))) for term in shuffled])


def frustrated(n=6, batch=(), scale=0.35, counts=None, **options):
    """Mixed signs, fields, and terms of two, three and four nodes."""
    topology = random_topology(n, counts or {2: n + 2, 3: 3, 4: 2})
    coupling = scale * torch.randn(*batch, topology.num_terms, dtype=torch.float64)
    return Ising(topology, coupling, 0.3 * torch.randn(*batch, n, dtype=torch.float64), **options)


def torus_log_partition(side, coupling):
    """Kaufman's (1949) finite-size solution of the periodic square ferromagnet, differentiable."""
    angles = math.pi * torch.arange(2 * side, dtype=torch.float64) / side
    gammas = torch.acosh(torch.cosh(2 * coupling) / torch.tanh(2 * coupling) - angles[1:].cos())
    halves = side / 2 * torch.cat([(2 * coupling + coupling.tanh().log())[None], gammas])
    parts = [halves[parity::2] for parity in (0, 1)]
    logs = torch.stack([torch.logaddexp(part, -part).sum() for part in parts])
    factors = torch.stack([1 + part.tanh().prod() for part in parts])
    return side**2 / 2 * torch.log(2 * torch.sinh(2 * coupling)) - math.log(2) + (logs + factors.log()).logsumexp(0)


def torus_bond_sum(side, coupling):
    coupling = torch.tensor(coupling, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(torus_log_partition(side, coupling), coupling)[0]


def curie_weiss_log_weights(n, beta, field):
    """For each number of +1 spins."""
    ups = torch.arange(n + 1, dtype=torch.float64)
    total = 2 * ups - n
    ways = math.lgamma(n + 1) - torch.lgamma(ups + 1) - torch.lgamma(n - ups + 1)
    return ways + beta / n * (total**2 - n) / 2 + field * total
