PYTHON ?= python3
VENV ?= .venv
PINS ?=
PYTEST_ARGS ?= -n auto --dist worksteal
ARGS ?=

.PHONY: demo test test-all lint docs notebooks bench check-device check-h100

demo: $(VENV)/.examples
	$(VENV)/bin/python -m gradtx.examples.recommender $(ARGS)

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -m 'not slow' $(PYTEST_ARGS)

test-all: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q $(PYTEST_ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.docs
	$(VENV)/bin/mkdocs build

notebooks: $(VENV)/.test $(VENV)/.docs
	PATH="$(abspath $(VENV))/bin:$$PATH" jupyter nbconvert --execute --to notebook \
		--ExecutePreprocessor.timeout=120 --output-dir site/notebooks notebooks/*.ipynb

bench: $(VENV)/.test
	$(VENV)/bin/python -m benchmarks $(ARGS)

# With the machine's own Python and packages: it installs nothing.
check-device:
	$(PYTHON) -m tests.devices.check $(ARGS)

# Compiles for an H100, and needs no GPU.
check-h100:
	.ci/h100 $(PYTHON) build/h100

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gradtx needs Python 3.11 or newer. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples $(VENV)/.test $(VENV)/.lint $(VENV)/.docs: $(VENV)/.%: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing gradtx[$*] into $(VENV)"
	@$(VENV)/bin/pip install --quiet --editable '.[$*]' $(PINS)
	@touch $@
