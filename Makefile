PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt

.PHONY: audit install test lint bench install-check

audit: .venv/.installed  ## Audit the default model; pass options with ARGS="..."
	$(BIN)/knowdo audit $(ARGS)

install: .venv/.installed

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev  ## On a quiet machine; docs/performance.md has the figures
	$(BIN)/python benchmarks/decisions.py $(ARGS)
	$(BIN)/python benchmarks/rationales.py
	$(BIN)/python benchmarks/harness.py
	$(BIN)/python benchmarks/stopping.py
	$(BIN)/python benchmarks/prefixes.py

install-check:
	PYTHON=$(PYTHON) .ci/install-check

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "knowdo needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[local,train,serve]'
	@touch $@

.venv/.dev: .venv/.installed
	$(PIP) --editable '.[local,train,serve,dev]'
	@touch $@
