# Each target sets up what it needs, in .venv.
PYTHON ?= python3
# The release that the tests and the figures in the docs were run with.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Idle OpenMP threads would spin, and starve the other worker.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist worksteal
# These two take minutes on the portable path. `make test NOT_THE_SLOWEST=` runs them there too.
NOT_THE_SLOWEST ?= -k "not many_steps and not (a_step_stays_inside and volume)"

.PHONY: demo test lint benchmark benchmark-data zoo gpu

demo: .venv/has-demo
	$(BIN)/python examples/brain_mri.py

test: .venv/has-test
	$(PYTEST)
	OUTSIZE_PORTABLE=1 $(PYTEST) tests/memory tests/tiling/test_windows.py $(NOT_THE_SLOWEST)
	$(PYTEST) tests/gpu --stand-in

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-benchmark
	$(BIN)/python benchmarks/against_peers.py

benchmark-data: .venv/has-benchmark
	for name in loading slow_storage many_samples sequences; do $(BIN)/python benchmarks/$$name.py || exit; done

zoo: .venv/has-benchmark
	$(BIN)/python benchmarks/zoo.py --plan

gpu: .venv/has-test .venv/has-benchmark
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no GPU")'
	$(BIN)/python -m pytest tests/gpu
	$(BIN)/python benchmarks/against_peers.py --device cuda
	$(BIN)/python benchmarks/sequences.py --device cuda

.venv/has-%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "outsize needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
