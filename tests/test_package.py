"""The package as a whole: its layers, its public names and what importing it does."""

import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pyro_ising

ROOT = Path(pyro_ising.__file__).parent

# From the bottom up. A module may import from its own layer and those below.
LAYERS = [
    {
        "archive",
        "caching",
        "colouring",
        "display",
        "forking",
        "hypergraph",
        "parameters",
        "polynomial",
        "progress",
        "seeding",
        "spins",
        "topology",
        "validation",
    },
    {"exact", "pseudolikelihood", "sampling"},
    {"batching", "chain", "distribution", "likelihoods", "matrices", "models", "results", "sites"},
    {"learning"},
    {"bayes"},
    {"checks"},
    {"interop", "plot", "saving"},
    {"__init__"},
]


def layer_of(name):
    (layer,) = (index for index, names in enumerate(LAYERS) if name in names)
    return layer


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.py")), ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_down(path):
    own = layer_of(path.relative_to(ROOT).parts[0].removesuffix(".py"))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pyro_ising"):
            for alias in node.names:
                assert layer_of(f"{node.module}.{alias.name}".split(".")[1]) <= own


def test_the_public_names_are_one_list():
    names = {name for name, value in vars(pyro_ising).items() if name[0] != "_" and not inspect.ismodule(value)}
    assert names == {name for name in pyro_ising.__all__ if not inspect.ismodule(getattr(pyro_ising, name))}


def test_importing_changes_no_global_state_and_loads_no_tables():
    script = """
import sys, pyro, torch
def state():
    flags = torch.get_num_threads(), torch.get_default_dtype(), torch.distributions.Distribution._validate_args
    return flags, torch.get_rng_state().tolist()
before = state()
import pyro_ising
assert state() == before
assert not {"pandas", "networkx", "matplotlib", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def public_objects():
    for name in pyro_ising.__all__:
        value = getattr(pyro_ising, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{member}", getattr(value, member)) for member in value.__all__)
        else:
            yield name, value


def test_every_public_name_has_an_example():
    documented = ((name, value) for name, value in public_objects() if callable(value))
    assert [name for name, value in documented if ">>>" not in (value.__doc__ or "")] == []


def test_it_works_where_numba_has_nowhere_to_cache():
    script = (
        "from pyro_ising import Topology, colouring; assert colouring.colour(Topology.grid(2, 2).hypergraph).max() == 1"
    )
    # This locator takes only code in a notebook, so none is found, as on a read-only system.
    subprocess.run(
        [sys.executable, "-c", script],
        check=True,
        env=os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"},
    )
