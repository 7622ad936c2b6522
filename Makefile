# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
# More than the cores, since many tests wait for a lease or a countdown.
WORKERS ?= 5
BIN := .venv/bin

.PHONY: demo demo-console test lint docs compat chaos bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

.PRECIOUS: .venv/with-%

demo: .venv/with-demo
	$(BIN)/fairqueue demo

demo-console: .venv/with-demo
	$(BIN)/fairqueue demo --console $(ARGS)

test: .venv/with-test
	$(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal $(ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	luacheck --quiet fairqueue

docs: .venv/with-dev
	$(BIN)/mkdocs build --strict --quiet

compat: .venv/with-compat
	$(BIN)/python -m tests.compat.run $(ARGS)

chaos: .venv/with-test
	$(BIN)/python -m tests.chaos.run $(ARGS)

bench: .venv/with-bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.cost
	$(BIN)/python -m benchmarks.floor
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.flow
	$(BIN)/python -m benchmarks.plans
	$(BIN)/python -m benchmarks.scrape
	$(BIN)/python -m benchmarks.console
	$(BIN)/python -m benchmarks.estimates
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.reload
	$(BIN)/python -m benchmarks.loop
	$(BIN)/python -m benchmarks.overload
	$(BIN)/python -m benchmarks.adaptive
