# Airflow refuses to be installed on Python 3.15.
PYTHON_VERSION := $(file < .python-version)
PYTHON ?= python$(PYTHON_VERSION)
# More arguments for pytest or the script: make test ARGS="-k lease -x"
ARGS ?=
# VENV=.venv-newest picks the newest release of every package, in place of the pinned ones.
VENV := .venv
# What also runs on the oldest supported Airflow, less the tests marked needs_airflow34. These files test only the core.
CORE_TESTS := busy_work faults_between_lines healthy_work interrupts line pools_and_threads process_death \
	protections_removed serials_races session_loss silent_network
AIRFLOW32_TESTS ?= tests $(CORE_TESTS:%=--ignore=tests/test_%.py)
# Airflow 3.2 gets the libraries of its day: its API server does not start with the newest ones.
AIRFLOW32_DATE := 2026-06-01
# The tests mostly wait, so several run at a time. ARGS="-n 0" runs them one by one.
SIDE_BY_SIDE := -n 3 --dist loadgroup --no-loadscope-reorder

UV := .cache/uv/bin/uv
BIN := $(VENV)/bin
ENV := $(VENV)/.built
COMPILE := $(UV) pip compile --quiet pyproject.toml --group dev --group bench --universal \
	--python-version $(PYTHON_VERSION) --no-annotate --custom-compile-command "make constraints"

# Airflow takes twice as long to import without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help env demo ui test test-slow test-release test-airflow32 lint soak bench constraints clean

help: ## List these targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1|/p' Makefile | awk -F '|' '{ printf "%-16s%s\n", $$1, $$2 }'

env: $(ENV) ## Build .venv

demo: $(ENV) ## Let example runs compete under a private MySQL and Airflow, and show the outcomes
	@$(BIN)/python -m devstack.demo

ui: $(ENV) ## The same, then leave Airflow up until Ctrl-C
	@$(BIN)/python -m devstack.demo --stay

test: $(ENV) ## Run the tests that are not marked slow (MYSQL_VERSION=8.0 picks another MySQL)
	$(BIN)/pytest -m "not slow" $(SIDE_BY_SIDE) $(ARGS)

test-slow: $(ENV) ## Run the tests marked slow
	$(BIN)/pytest -m "slow and not release" $(SIDE_BY_SIDE) $(ARGS)

test-release: $(ENV) ## Run the slow tests that CI has no time for
	$(BIN)/pytest -m release $(SIDE_BY_SIDE) $(ARGS)
	GROUP_RUNS=32 $(BIN)/pytest tests/test_group_deployment.py $(ARGS)

test-airflow32: .venv-airflow32/.built ## Run tests on Airflow 3.2
	.venv-airflow32/bin/pytest -m "not slow and not needs_airflow34" $(SIDE_BY_SIDE) $(AIRFLOW32_TESTS) $(ARGS)

lint: $(ENV) ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(ENV) ## Run the soak test
	$(BIN)/python -m devstack.soak $(ARGS)

bench: $(ENV) ## Run the benchmarks
	$(UV) pip install --quiet --python $(VENV) --group bench --constraints constraints.txt
	$(BIN)/python -m benchmarks $(ARGS)

constraints: | $(UV) ## Pin new dependencies (ARGS=--upgrade moves the old pins too)
	$(COMPILE) --output-file constraints.txt $(ARGS)
	echo 'apache-airflow==3.2.*' | $(COMPILE) --constraints - --exclude-newer $(AIRFLOW32_DATE) \
		--output-file devstack/constraints-airflow32.txt $(ARGS)

clean: ## Remove environments, downloads and caches
	rm -rf .venv .venv-* .cache .*_cache .hypothesis dist
	find . -name __pycache__ -prune -exec rm -rf {} +

$(UV):
	$(PYTHON) -m venv .cache/uv
	.cache/uv/bin/pip install --quiet uv==0.14.1

.venv/.built: constraints.txt
.venv-airflow32/.built: devstack/constraints-airflow32.txt
.venv/.built .venv-airflow32/.built: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .cache/uv/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) --editable . --group dev --constraints $(filter %.txt,$^)
	@touch $@

# This installs a copy as the README does: with plain pip and no pins, which needs MySQL's C headers.
.PHONY: .venv-newest/.built
.venv-newest/.built:
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet .
	$(@D)/bin/pip install --quiet --group dev
