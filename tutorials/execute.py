"""Run notebooks, and store their outputs in them: `python -m tutorials.execute [NOTEBOOK ...]`."""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def needs_data(notebook):
    return any("PYRO_ISING_DATA" in cell.source for cell in notebook.cells if cell.cell_type == "code")


def execute(notebook, quick=False):
    environment = {name: value for name, value in os.environ.items() if name not in ("MPLBACKEND", "PYRO_ISING_QUICK")}
    # tqdm warns on import if the notebook has no widgets, though no bar is drawn.
    environment |= {"TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore:IProgress not found"}
    environment |= {"PYRO_ISING_QUICK": "1"} if quick else {}
    config = Config({"KernelManager": {"transport_encryption": "auto"}})
    client = NotebookClient(notebook, config=config, timeout=1800, record_timing=False, coalesce_streams=True)
    return client.execute(env=environment)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        notebook = nbformat.read(path, as_version=4)
        if needs_data(notebook) and "PYRO_ISING_DATA" not in os.environ:
            print(f"Skipping {path.name}, which needs PYRO_ISING_DATA.")
        else:
            print(f"Running {path.name}", flush=True)
            nbformat.write(execute(notebook), path)
