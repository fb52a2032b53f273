PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt

CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge
MODEL := models/SmolLM3-3B-Q4_0.gguf
SMALL_MODEL := models/SmolLM2-135M-Instruct-Q8_0.gguf

.PHONY: audit study install test test-slow lint bench install-check servers install-servers install-browser postgres install-postgres

audit: .venv/.installed $(MODEL)  ## Audit SmolLM3-3B; pass more options with ARGS="..."
	$(BIN)/knowdo audit gguf:$(MODEL) $(OFF) --probe length --samples 18 --set lengths=250 --set context=4096 $(ARGS)

STUDY := $(BIN)/knowdo audit gguf:$(MODEL) --set context=4352 $(ARGS)
OFF := --set thinking=false
ON := --set temperature=0.6 --set max_tokens=3072 --set concurrency=8
METATOOL ?= Task1.json

study: .venv/.installed $(MODEL)  ## SmolLM3-3B with thinking off and on. It takes hours, and resumes
	$(STUDY) $(OFF) --probe ucb --out runs/study/off-ucb
	$(STUDY) $(OFF) --probe premise --samples 24 --set verify=false --set answers=yes-no --out runs/study/off-premise
	$(STUDY) $(ON) --probe ucb --samples 6 --out runs/study/on-ucb
	$(STUDY) $(ON) --probe premise --samples 12 --seed 1 --set verify=false --out runs/study/on-premise
	$(STUDY) $(ON) --probe tools --data $(METATOOL) --samples 24 --out runs/study/on-tools
	$(BIN)/knowdo audit hf:HuggingFaceTB/SmolLM3-3B --set dtype=int8 $(ARGS) $(OFF) --probe tools --data $(METATOOL) \
		--samples 48 --set opening=48 --out runs/study/off-tools

install: .venv/.installed

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test: .venv/.dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/.dev $(SMALL_MODEL)
	$(PYTEST) -m slow $(ARGS)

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

servers: .venv/.dev install-servers $(SMALL_MODEL)  ## Serve a small model on llama.cpp and Ollama, until Ctrl-C
	$(BIN)/python tests/support/servers.py $(SMALL_MODEL)

# Each has its own prefix, since Ollama crashes on llama.cpp's libggml.
install-servers: .servers/llama.cpp/bin/llama-server .servers/ollama/bin/ollama

postgres: .venv/.dev install-postgres  ## Serve an empty PostgreSQL database for guards, until Ctrl-C
	$(BIN)/python tests/support/postgres.py

install-postgres: .servers/postgresql/bin/postgres

install-browser:  ## Chromium, for the tests of the report; on Debian, as root
	command -v chromium || (apt-get update -qq && apt-get install -qq --yes chromium fonts-dejavu-core)

.servers/llama.cpp/bin/llama-server:
	$(CONDA) --prefix $(CURDIR)/.servers/llama.cpp 'llama.cpp=9222=cpu*'

.servers/ollama/bin/ollama:
	$(CONDA) --prefix $(CURDIR)/.servers/ollama 'ollama=0.24.0=cpu*'

# For root the server runs as the user nobody, who cannot get into a checkout such as one under /root.
.servers/postgresql/bin/postgres:
	mkdir -p .servers && rm -rf .servers/postgresql
	if [ "$$(id -u)" = 0 ] && ! su nobody -s /bin/sh -c 'test -x "$(CURDIR)/.servers"'; then \
		open=$$(mktemp -d /var/tmp/knowdo-postgresql.XXXXXX) && chmod 755 $$open && ln -s $$open/env .servers/postgresql; fi
	umask 022 && $(CONDA) --prefix "$$(readlink .servers/postgresql || echo $(CURDIR)/.servers/postgresql)" 'postgresql=18'

models/%-Q4_0.gguf: | .venv/.installed
	$(BIN)/python scripts/make_gguf.py HuggingFaceTB/$* $@

models/%-Q8_0.gguf: | .venv/.installed
	$(BIN)/python scripts/make_gguf.py HuggingFaceTB/$* $@

install-check:
	PYTHON=$(PYTHON) .ci/install-check

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "knowdo needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[local,gguf,train,serve]' sentencepiece
	@touch $@

.venv/.dev: .venv/.installed
	$(PIP) --editable '.[local,gguf,train,serve,dev]'
	@touch $@
