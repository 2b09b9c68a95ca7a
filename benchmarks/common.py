"""Timing and tables for the benchmarks."""

import time

import pandas as pd


def timed(function):
    """The function's result, and the seconds it took."""
    started = time.perf_counter()
    result = function()
    return result, time.perf_counter() - started


def best_time(function, repeats=5):
    """Seconds for the fastest of several calls, after one that warms up."""
    function()
    return min(timed(function)[1] for _ in range(repeats))


def show(title, rows):
    print(f"\n{title}\n{pd.DataFrame(rows).to_string(index=False, float_format='{:.4g}'.format)}", flush=True)


def z_score(values, expected):
    """How many standard errors the mean of independent values lies from its expectation."""
    values = values.double()
    return float((values.mean() - expected) / values.std() * len(values) ** 0.5)


def two_sample_z(first, second):
    first, second = first.double(), second.double()
    return float((first.mean() - second.mean()) / (first.var() / len(first) + second.var() / len(second)).sqrt())
