"""Seeds every test and docstring example, and gives the examples their imports."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pyro
import pytest
import torch

import pyro_ising

# Triton reads this on import. Without a GPU, its interpreter runs the CUDA kernel on the CPU.
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
collect_ignore_glob = [] if find_spec("triton") else ["*triton*"]
os.environ.setdefault("MPLBACKEND", "agg")


@pytest.fixture(autouse=True)
def _fresh_state(doctest_namespace):
    doctest_namespace.update(vars(pyro_ising), torch=torch, pyro=pyro)
    pyro.set_rng_seed(0)
    pyro.clear_param_store()
    pyro.enable_validation(True)
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def data_folder():
    if "PYRO_ISING_DATA" not in os.environ:
        pytest.skip("PYRO_ISING_DATA doesn't name a folder of real data")
    return Path(os.environ["PYRO_ISING_DATA"])
