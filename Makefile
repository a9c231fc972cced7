PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-frameworks lint bench

demo: $(VENV)/.server
	$(BIN)/rankpulse demo

# Most tests spend their time waiting for a job, so three run at once even on two cores.
test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist worksteal $(PYTEST_ARGS)

test-frameworks:
	PYTHON=$(PYTHON) sh tests/frameworks/run.sh $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.scorecard
	$(BIN)/python -m benchmarks.agent_cost
	$(BIN)/python -m benchmarks.pages
	$(BIN)/python -m benchmarks.analyze

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.server: pyproject.toml app/rankpulse.pth | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml app/rankpulse.pth | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	sh tests/install-programs.sh
	touch $@
