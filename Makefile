PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint docs tutorials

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

# adelie needs NumPy 1, so the peers have an environment of their own.
benchmark-%: .venv-peers/.installed
	.venv-peers/bin/python -m benchmarks.$* $(ARGS)

.venv-peers/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet $$(grep '^torch==' constraints.txt) --editable ".[benchmarks]"
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
