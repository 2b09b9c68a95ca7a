"""Large inputs and start-up, each in a process of its own. Memory is read as Linux reports it. `speed` runs these."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.common import in_new_process, timed
from pyro_ising import Glauber, Ising, Topology

START_UP = """
from time import perf_counter
import pyro
times = [perf_counter()]
from pyro_ising import Glauber, Ising, Topology
times.append(perf_counter())
Ising(Topology.grid(40, 40), {coupling}, sampler={sampler}).sample((256,))
print(times[1] - times[0], perf_counter() - times[1])
"""


def megabytes(kind):
    return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def sample_grid(rows, cols, chains, sweeps):
    Ising(Topology.grid(rows, cols), 0.3, sampler=Glauber(sweeps)).sample((chains,))


def score_grid(side, rows):
    coupling = torch.tensor(0.3, requires_grad=True)
    Ising(Topology.grid(side, side), coupling).log_prob(torch.ones(rows, side**2)).sum().backward()


def measure(task, warm_up, arguments):
    """Seconds, the megabytes that the task added, and the process's peak, once compiled code is loaded."""
    task(*warm_up)
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _, seconds = timed(lambda: task(*arguments))
    return seconds, megabytes("VmHWM") - before, megabytes("VmHWM")


def scaling():
    cases = {
        "Nodes: 100,000, built and swept 100 times in 64 chains": (
            sample_grid,
            (250, 400, 64, 100),
            (1000, 1000, 64, 100),
        ),
        "Chains: 1,024 of 10,000 nodes, swept 100 times": (sample_grid, (100, 100, 1024, 100), (100, 100, 10_240, 100)),
        "Rows: 5,000 of 2,500 nodes, `log_prob` and gradient": (score_grid, (50, 5000), (50, 50_000)),
    }
    for name, (task, *sizes) in cases.items():
        warm_up = (9, 9, 64, 1) if task is sample_grid else (9, 9)
        small, large = (min(in_new_process(measure, task, warm_up, size) for _ in range(2)) for size in sizes)
        ratios = {"Time at ten times": large[0] / small[0], "Memory at ten times": large[1] / small[1]}
        yield {"Grid": name, "Seconds": small[0], "MB": small[1], **ratios}


def first_calls(cache, **model):
    command = [sys.executable, "-c", START_UP.format(**model)]
    return [
        float(word) for word in subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}).split()
    ]


def start_up():
    cases = {
        "`Glauber(100)`": {"coupling": 0.3, "sampler": "Glauber(100)"},
        "default, by coupling from the past": {"coupling": 0.3, "sampler": None},
        "default, by Swendsen–Wang": {"coupling": 0.5, "sampler": None},
    }
    imports = []
    for name, model in cases.items():
        with tempfile.TemporaryDirectory() as cache:
            ever, *cached = (first_calls(cache, **model) for _ in range(3))
        imports += [run[0] for run in cached]
        yield {
            "Task": f"First 256 draws of a 40×40 grid: {name}",
            "Seconds": min(run[1] for run in cached),
            "Seconds, compiling": ever[1],
        }
    yield {"Task": "Import, after Pyro's", "Seconds": min(imports)}
    seconds, _, peak = in_new_process(measure, sample_grid, (200, 200, 1, 1), (1000, 1000, 1, 1))
    yield {
        "Task": "A 1000×1000 grid built, coloured and swept once",
        "Seconds": seconds,
        "Peak MB of the process": peak,
    }
