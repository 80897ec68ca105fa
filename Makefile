# Each target sets up what it needs, in .venv.
PYTHON ?= python3
# The release that the tests and the figures in the docs were run with.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/has-demo
	$(BIN)/python examples/brain_mri.py

test: .venv/has-test
	$(BIN)/python -m pytest

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-demo
	$(BIN)/python benchmarks/against_plain.py

.venv/has-%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "outsize needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
