"""One suite over every kernel."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from pyro_ising import Ising, Topology
from pyro_ising.parameters import Parameters
from pyro_ising.sampling.kernels import noise, numba_kernel, torch_kernel
from tests import reference
from tests.reference import assert_law, frustrated, law, one_of

CPU = torch.device("cpu")
SWEEPS = 60


@pytest.fixture(params=[torch_kernel, numba_kernel], ids=["torch", "numba"])
def kernel(request):
    return request.param


def flat(ising):
    parameters = (torch.atleast_2d(part).float() for part in (ising.coupling, ising.field))
    return Parameters(ising.topology.hypergraph, *parameters)


def run(kernel, model, chains, sweeps=SWEEPS, *, start=1, scale=None, bounding=False, seeds=None):
    spins = torch.as_tensor(start, dtype=torch.int8).expand(model.num_sets, chains, model.num_nodes)
    seeds = noise.draw_seeds(spins.shape[:2], CPU) if seeds is None else seeds
    return kernel.sweep(model, spins, seeds, sweeps, scale, bounding)


@pytest.mark.parametrize("counts", [{2: 12}, {2: 8, 3: 3, 4: 2}, {3: 5}, {6: 1}], ids=str)
def test_shared_parameters_give_the_law(kernel, counts):
    ising = frustrated(counts=counts)
    assert_law(run(kernel, flat(ising), 30_000), law(ising))


@pytest.mark.parametrize("chains", [1, 5, 70])
def test_each_set_gives_its_law_with_its_clamps(kernel, chains):
    ising = frustrated(batch=(3,))
    given = torch.tensor([[0.0] * 6, [1, 0, 0, 0, 0, 0], [0, 0, -1, 0, 1, 0]])
    model = flat(ising)._replace(field=torch.where(given != 0, given * math.inf, ising.field).float())
    draws = run(kernel, model.select_sets(torch.arange(3).repeat(7000 // chains)), chains)
    for index in range(3):
        assert_law(draws[index::3], law(one_of(ising, index), given[index]))


def test_scale_multiplies_the_couplings_alone(kernel):
    ising = frustrated()
    draws = run(kernel, flat(ising), 30_000, scale=torch.tensor([[0.0, 0.5, 1.2]]).repeat(1, 10_000))
    for index, scale in enumerate([0.0, 0.5, 1.2]):
        assert_law(draws[0, index::3], law(Ising(ising.topology, scale * ising.coupling, ising.field)))


def test_rare_states_keep_their_probability(kernel):
    model = flat(Ising(Topology(2, []), 0.0, [-5.0, 5.0]))
    rare = (run(kernel, model, 2_000_000, 1)[0] * torch.tensor([1, -1]) > 0).sum(0)
    for count in rare:
        reference.assert_rate(count, 2_000_000, 1 / (1 + math.exp(10)))


@pytest.mark.parametrize(("sets", "chains"), [(1, 1), (2, 1), (1, 9), (4, 3), (1, 130), (100, 1), (3, 40)])
@pytest.mark.parametrize("bounding", [False, True])
def test_the_kernels_agree_at_every_block_width(sets, chains, bounding):
    """The law tests use wide blocks. This carries them over to the others."""
    model = flat(frustrated(37, batch=(sets,), counts={2: 50, 3: 9}))
    seeds = noise.draw_seeds((sets, chains), CPU)
    options = {"seeds": seeds, "bounding": bounding, "start": int(not bounding)}
    assert_close(run(numba_kernel, model, chains, 3, **options), run(torch_kernel, model, chains, 3, **options))


def test_a_single_long_chain_agrees_across_noise_buffers():
    model, seeds = flat(Ising(Topology.grid(41, 31), 0.3, 0.1)), noise.draw_seeds((1, 1), CPU)
    assert_close(run(numba_kernel, model, 1, 3, seeds=seeds), run(torch_kernel, model, 1, 3, seeds=seeds))


def test_noise_is_splitmix64():
    """The generator's first output for the seed 1234567, from its reference implementation."""
    output = 6457827717110365317
    draws = torch.tensor([output >> 33, output >> 1 & noise.LARGEST], dtype=torch.float64)
    seed = noise.advance(torch.tensor(1234567), 2, 1)
    assert_close(noise.thresholds(seed, 2), (((draws + 0.5) / 2**31).logit() / 2).float())


def test_a_bounding_chain_holds_every_start(kernel):
    model, seeds = flat(frustrated(scale=0.15)), noise.draw_seeds((1, 300), CPU)
    bound = run(kernel, model, 300, 3, start=0, bounding=True, seeds=seeds)
    assert 0.1 < (bound == 0).float().mean() < 0.9
    for start in reference.states(6):
        assert (run(kernel, model, 300, 3, start=start, seeds=seeds) * bound >= 0).all()


@pytest.mark.parametrize(("sets", "chains"), [(1, 1), (1, 100), (50, 2)])
def test_interaction_is_the_couplings_energy(kernel, sets, chains):
    ising = frustrated(20, batch=(sets,), counts={2: 150, 3: 20})
    spins = torch.randn(sets, chains, 20).sign()
    expected = (reference.products(ising.topology, spins) * ising.coupling[:, None]).sum(-1)
    assert_close(kernel.interaction(flat(ising), spins.char()), expected, atol=1e-4, rtol=0)


def test_seeds_repeat_across_processes_and_thread_counts():
    script = """
import hashlib, sys, pyro, torch
from pyro_ising import Glauber, models
torch.set_num_threads(int(sys.argv[1]))
pyro.set_rng_seed(5)
cases = [(0.3, Glauber(50)), (0.3, None), (0.6, None)]
draws = [models.ferromagnet(30, 30, coupling, sampler=sampler).sample((300,)) for coupling, sampler in cases]
print(hashlib.sha256(torch.stack(draws).numpy().tobytes()).hexdigest())
"""
    outputs = {
        subprocess.check_output([sys.executable, "-c", script, threads], env=os.environ | {"PYTHONHASHSEED": threads})
        for threads in "13"
    }
    assert len(outputs) == 1
