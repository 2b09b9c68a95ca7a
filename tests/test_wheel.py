"""The built package, away from the checkout and without its extras."""

import os
import shutil
import subprocess
import sys
import zipfile

from tests.test_docs import EXAMPLES, ROOT

EXTRAS = ("arviz_base", "dimod", "matplotlib", "sklearn", "triton")


def test_the_wheel_holds_the_whole_package_and_runs_the_readme(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "pyro_ising", source / "pyro_ising", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source).as_posix() for path in source.glob("pyro_ising/**/*") if path.is_file()}
    build = ["wheel", "--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source]
    subprocess.run([sys.executable, "-m", "pip", *build], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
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
