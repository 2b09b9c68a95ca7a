import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch

from pyro_ising import Ising, Topology
from pyro_ising.utils.threads import run_in_shares


def test_a_thread_may_sample_and_fit_after_the_main_one_has_ended():
    script = """
import threading, torch
from pyro_ising import Glauber, Ising, Topology, fit
torch.set_num_threads(2)
def draw():
    torch.manual_seed(0)
    return Ising(Topology.grid(20, 20), 0.3, sampler=Glauber(200)).sample((256,))
def later(before):
    threading.main_thread().join()
    print(torch.equal(draw(), before), fit(before[:, :5]).converged)
threading.Thread(target=later, args=[draw()]).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "True"]


@mock.patch.object(torch, "get_num_threads", mock.Mock(return_value=3))
def test_long_work_is_cut_into_short_shares_that_cover_it_once():
    done, workers = [], set()

    def task(share):
        time.sleep(0.002)
        done.append(range(1000)[share]), workers.add(threading.get_ident())

    run_in_shares(task, 1000, 5e9)
    assert sorted(item for share in done for item in share) == list(range(1000))
    assert max(map(len, done)) <= 10
    assert len(workers) == 3


@mock.patch.object(torch, "get_num_threads", mock.Mock(return_value=2))
def test_an_interrupt_stops_the_other_threads_too():
    done, caller = [], threading.current_thread()

    def task(share):
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        time.sleep(0.01)
        done.append(share)

    with pytest.raises(KeyboardInterrupt):
        run_in_shares(task, 1000, 5e10)
    time.sleep(0.3)
    assert len(done) < 10


def test_sampling_under_a_transform_touches_no_gpu_and_no_global_seed():
    def draw(coupling):
        return Ising(Topology.grid(2, 2), coupling).sample((50,))

    with mock.patch.object(torch.random, "fork_rng") as fork, mock.patch.object(torch.cuda, "manual_seed_all") as seed:
        draws = torch.vmap(draw, randomness="different")(torch.zeros(2, 1))
    assert not torch.equal(*draws)
    assert fork.call_count == seed.call_count == 0
