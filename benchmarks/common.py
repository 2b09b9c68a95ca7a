"""Timing and tables for the benchmarks."""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd
import pyro


def run_parts(*parts):
    """Run the parts named on the command line, or all of them, each from the same seed."""
    named = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or named:
        pyro.set_rng_seed(0)
        named[name]()


def timed(function):
    """The function's result, and the seconds it took."""
    started = time.perf_counter()
    result = function()
    return result, time.perf_counter() - started


def best_time(function, repeats=5):
    """Seconds for the fastest of several calls, after one that warms up."""
    function()
    return min(timed(function)[1] for _ in range(repeats))


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def require_agreement(name, z):
    """A z-score between two answers, which stops the benchmark if chance can't explain it."""
    if not abs(z) < 4.5:
        raise RuntimeError(f"{name} got another answer: z = {z:.1f}.")
    return abs(z)


def show(title, rows):
    print(f"\n{title}\n{pd.DataFrame(rows).to_string(index=False, float_format='{:.4g}'.format)}", flush=True)


def z_score(values, expected):
    """How many standard errors the mean of independent values lies from its expectation."""
    values = values.double()
    return float((values.mean() - expected) / values.std() * len(values) ** 0.5)


def two_sample_z(first, second):
    first, second = first.double(), second.double()
    return float((first.mean() - second.mean()) / (first.var() / len(first) + second.var() / len(second)).sqrt())
