"""The built package, away from the checkout and without its extras."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.test_docs import EXAMPLES, ROOT

EXTRAS = ("arviz_base", "dimod", "matplotlib", "sklearn", "triton")


def copy_of_the_source(folder):
    shutil.copytree(ROOT / "pyro_ising", folder / "pyro_ising", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def wheel_of(source, folder):
    pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_runs_the_readme(tmp_path):
    source, installed = copy_of_the_source(tmp_path / "source"), tmp_path / "installed"
    expected = {path.relative_to(source).as_posix() for path in source.glob("pyro_ising/**/*") if path.is_file()}
    with zipfile.ZipFile(wheel_of(source, tmp_path)) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(installed)

    script = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
{EXAMPLES["README.md"]}
assert sys.modules["pyro_ising"].__file__.startswith({str(installed)!r})
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(installed)}
    )


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="finds a virtual environment's folders as they are on Unix")
def test_an_upgrade_that_changes_only_an_imported_file_reaches_the_kernel(tmp_path):
    source, python = copy_of_the_source(tmp_path / "source"), tmp_path / "user/bin/python"
    venv.create(tmp_path / "user")
    (packages,) = tmp_path.glob("user/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    script = f"""
import torch, pyro_ising
from pyro_ising.graphs.parameters import Parameters
from pyro_ising.sampling.kernels import numba_kernel, torch_kernel
assert pyro_ising.__file__.startswith({str(packages)!r})
model = Parameters(pyro_ising.Topology.grid(4, 4).hypergraph, torch.full((1, 24), 0.25), torch.zeros(1, 16))
arguments = model, torch.ones(1, 20, 16, dtype=torch.int8), torch.arange(20)[None], 3, None, False
spins = numba_kernel.sweep(*arguments)
assert torch.equal(spins, torch_kernel.sweep(*arguments))
print(len(numba_kernel.sweep_blocks.stats.cache_hits), hash(tuple(spins.flatten().tolist())))
"""

    def install_and_run_twice(release):
        pip("--python", python, "install", "--upgrade", "--no-deps", wheel_of(source, tmp_path / release))
        first, second = (subprocess.check_output([python, "-c", script], cwd=tmp_path).split() for _ in range(2))
        assert [first[0], second] == [b"0", [b"1", first[1]]]
        return first[1]

    old = install_and_run_twice("old")
    for name, pattern in [
        ("pyproject.toml", r'(?m)^version = "[^"]*'),
        ("pyro_ising/sampling/kernels/noise.py", r"FIRST_MULTIPLIER = 0x"),
    ]:
        text = (source / name).read_text(encoding="utf-8")
        ending = ".post1" if name == "pyproject.toml" else "2 ^ 0x"
        (source / name).write_text(re.sub(pattern, rf"\g<0>{ending}", text), encoding="utf-8")
    assert install_and_run_twice("new") != old
