PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint docs tutorials benchmark benchmark-recovery gpu

demo: $(READY)
	$(BIN)/python tutorials/karate.py

# Runs the notebooks at full size, and stores their outputs in them. ARGS= names some.
tutorials: $(READY)
	$(BIN)/python -m tutorials.execute $(ARGS)

# Builds the manual into site/. A warning is an error.
docs: $(READY)
	$(BIN)/mkdocs build --strict

test: $(READY)
	$(BIN)/python -m pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the tables of docs/speed.md.
benchmark: .venv-benchmarks/.installed .venv-benchmarks-fits/.installed
	.venv-benchmarks/bin/python -m benchmarks.speed
	.venv-benchmarks-fits/bin/python -m benchmarks.speed fits

benchmark-recovery: .venv-benchmarks-fits/.installed
	.venv-benchmarks-fits/bin/python -m benchmarks.recovery $(ARGS)

benchmark-%: .venv-benchmarks/.installed
	.venv-benchmarks/bin/python -m benchmarks.$* $(ARGS)

gpu: .venv-benchmarks-gpu/.installed
	.venv-benchmarks-gpu/bin/python -c "import torch; torch.cuda.init()"
	.venv-benchmarks-gpu/bin/python -m pytest -q tests/test_cuda.py tests/sampling/test_kernels.py
	XLA_PYTHON_CLIENT_PREALLOCATE=false .venv-benchmarks-gpu/bin/python -m benchmarks.speed gpu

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
