"""Rewrite the tables of docs/speed.md.

Name the tables, or none for all but gpu.
"""

import re
import sys
from importlib import metadata
from pathlib import Path

import pandas as pd
import pyro
import torch

from benchmarks.critical import critical
from benchmarks.features import features, fits
from benchmarks.glauber import gpu, sampling, variants
from benchmarks.limits import scaling, start_up

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"

# Each table, with the packages beside torch whose versions it depends on.
TABLES = {
    sampling: ["numba", "dwave-samplers", "thrml", "jax", "mcising"],
    variants: ["numba"],
    critical: ["numba", "mcising", "peapods"],
    features: ["pyro-ppl", "networkx"],
    scaling: ["numba"],
    start_up: ["numba"],
    fits: ["scikit-learn"],
    gpu: ["triton", "thrml", "jax"],
}


def cell(value):
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.{3 if value >= 10 else 2}g}"


def markdown(rows):
    table = pd.DataFrame(rows)
    lines = [table.columns, ["---"] * table.shape[1], *(map(cell, row) for row in table.itertuples(index=False))]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def conditions(table):
    processor = torch.cpu.get_capabilities()["cpu_name"]
    cpu = f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ["torch", *TABLES[table]])
    if table is fits:
        (adelie,) = metadata.distributions(name="adelie", path=map(str, PAGE.parents[1].glob(".venv-adelie/lib/*/*")))
        versions += f", adelie {adelie.version}"
    return f"{torch.cuda.get_device_name() if table is gpu else cpu}; {versions}."


def rewrite(table):
    pyro.set_rng_seed(0)
    text, name = f"{markdown(list(table()))}\n\n{conditions(table)}", table.__name__
    print(f"\n{text}", flush=True)
    before, _, after = re.split(f"<!-- /?{name} -->", PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(f"{before}<!-- {name} -->\n\n{text}\n\n<!-- /{name} -->{after}", encoding="utf-8")


if __name__ == "__main__":
    named = {table.__name__: table for table in TABLES}
    for table in [named[name] for name in sys.argv[1:]] or [table for table in TABLES if table is not gpu]:
        rewrite(table)
