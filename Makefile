PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# A process for each core, which would gain nothing from threads of its own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow lint docs tutorials benchmark benchmark-recovery gpu

demo: $(READY)
	$(BIN)/python tutorials/karate.py

# Runs the notebooks at full size, and stores their outputs in them. ARGS= names some.
tutorials: $(READY)
	$(BIN)/python -m tutorials.execute $(ARGS)

# Builds the manual into site/. A warning is an error.
docs: $(READY)
	$(BIN)/mkdocs build --strict

test: $(READY)
	$(PYTEST) -m "not slow"

# The long statistical runs, the notebooks and the large inputs.
test-slow: $(READY)
	$(PYTEST) -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the tables of docs/speed.md.
benchmark: .venv-benchmarks/.installed .venv-adelie/.installed
	.venv-benchmarks/bin/python -m benchmarks.speed

benchmark-recovery: .venv-benchmarks/.installed .venv-adelie/.installed
	.venv-benchmarks/bin/python -m benchmarks.recovery $(ARGS)

benchmark-%: .venv-benchmarks/.installed
	.venv-benchmarks/bin/python -m benchmarks.$* $(ARGS)

gpu: .venv-benchmarks-gpu/.installed
	.venv-benchmarks-gpu/bin/python -c "import torch; torch.cuda.init()"
	.venv-benchmarks-gpu/bin/python -m pytest -q tests/test_cuda.py tests/sampling/test_kernels.py
	XLA_PYTHON_CLIENT_PREALLOCATE=false .venv-benchmarks-gpu/bin/python -m benchmarks.speed gpu

# adelie needs NumPy 1, and the package NumPy 2.
.venv-adelie/.installed:
	$(PYTHON) -m venv .venv-adelie
	.venv-adelie/bin/python -m pip install --quiet adelie threadpoolctl
	touch $@

# An environment for each extra of peers.
.PRECIOUS: .venv-%/.installed
.venv-%/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet $$(grep '^torch==' constraints.txt) --editable ".[$*]"
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
