# Each target sets up what it needs, in .venv.
PYTHON ?= python3
# The release that the tests and the figures in the docs were run with.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Idle OpenMP threads would spin, and starve the other worker.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-slow lint benchmark benchmark-jobs benchmark-data benchmark-processes benchmark-workers benchmark-serving benchmark-patches benchmark-kernels benchmark-operators benchmark-modelled-gpu zoo gpu docs test-spark-3

demo: .venv/has-demo
	$(BIN)/outsize demo

test: .venv/has-test
	@command -v java >/dev/null || echo "There is no Java, so Spark's tests are skipped."
	$(BIN)/python -m compileall -q src  # The tests start hundreds of processes, which may not write bytecode.
	$(PYTEST)
	OUTSIZE_PORTABLE=1 $(PYTEST) tests/memory -k '(not tiling or test_windows.py) and not whatever_people_bring and not test_the_limit.py and not test_large_operations.py and not test_a_chain_of_any_length and not test_a_region_that_fits'
	$(PYTEST) tests/gpu --stand-in -k 'not (test_a_transformer and not pinned-0) and not (test_a_volume and disk) and not test_plan_on_a_gpu'

test-slow: .venv/has-test-slow
	$(PYTEST) -m 'slow or hypothesis' --hypothesis-profile=slow -o faulthandler_timeout=1800
	OUTSIZE_PORTABLE=1 $(PYTEST) -m 'slow or not slow' tests/memory --ignore tests/memory/tiling
	$(PYTEST) tests/gpu --stand-in

# The oldest Spark that outsize takes.
test-spark-3: .venv/has-test
	$(BIN)/pip install --quiet --upgrade --target build/spark-3 "pyspark==3.5.*"
	PYTHONPATH=$(CURDIR)/build/spark-3 $(BIN)/python -m pytest tests/spark

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-docs
	$(BIN)/mkdocs build --strict --quiet

benchmark: .venv/has-benchmark
	$(BIN)/python benchmarks/against_peers.py

benchmark-jobs: .venv/has-benchmark
	$(BIN)/python benchmarks/whole_jobs.py

benchmark-data: .venv/has-benchmark
	for name in loading slow_storage many_samples sequences; do $(BIN)/python benchmarks/$$name.py || exit; done

benchmark-processes: .venv/has-benchmark
	for name in processes sharding spatial splitting slow_network; do $(BIN)/python benchmarks/$$name.py || exit; done

benchmark-workers: .venv/has-benchmark
	for name in exchanging averaging feeding mining; do $(BIN)/python benchmarks/$$name.py || exit; done

benchmark-serving: .venv/has-benchmark
	for name in predicting serving; do $(BIN)/python benchmarks/$$name.py || exit; done

benchmark-patches: .venv/has-benchmark
	$(BIN)/python benchmarks/patches.py

benchmark-kernels: .venv/has-benchmark
	$(BIN)/python benchmarks/kernel_methods.py

benchmark-operators: .venv/has-benchmark
	$(BIN)/python benchmarks/scaled_operators.py

zoo: .venv/has-benchmark
	$(BIN)/python benchmarks/zoo.py --plan

# With the torch that is installed. It downloads nothing.
gpu:
	$(PYTHON) tests/gpu/report.py

benchmark-modelled-gpu: .venv/has-benchmark
	$(BIN)/python benchmarks/modelled_gpu.py

# Several extras, joined by +, take one run of pip.
.venv/has-%: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "outsize needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable ".[$$(echo $* | tr + ,)]"
	@# On all cores, where pip takes one. Some packages ship files that do not compile.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib >/dev/null 2>&1 || true
	touch $(addprefix .venv/has-,$(subst +, ,$*))
