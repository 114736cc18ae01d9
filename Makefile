PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install -q -c constraints.txt -e

# The model from the environment or .env, else a small one that runs on this machine.
MODEL := $(or $(REDRAFT_MODEL),$(shell sed -n 's/^REDRAFT_MODEL=//p' .env 2>/dev/null | tr -d "\"'"))
RUN_MODEL := $(or $(MODEL),local:HuggingFaceTB/SmolLM2-360M-Instruct)

.PHONY: run test lint chaos bench bench-engine bench-sizes bench-record up

run: $(VENV)/.base $(if $(filter local:%,$(RUN_MODEL)),$(VENV)/.local)
	$(if $(MODEL),,REDRAFT_MAX_OUTPUT_TOKENS=80) $(BIN)/redraft run producers/samples/prompts.jsonl --model '$(RUN_MODEL)' --policy '{"timeout": 900}' --out out/results.csv

test: lint
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 3 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@if command -v luacheck >/dev/null || [ -n "$$CI" ]; then luacheck -q src; else echo "luacheck is not installed, so the Lua is not linted."; fi

chaos: $(VENV)/.dev
	$(BIN)/pytest -q -s -m long

# In a network namespace with only loopback, because Curator would report its use. Postgres refuses to be root there.
bench: $(VENV)/.dev $(VENV)-redraft/.ready $(VENV)-lm-deluge/.ready $(VENV)-curator/.ready $(VENV)-aiohttp/.ready
	unshare -rn sh -c 'ip link set lo up && exec unshare --map-user=1 "$$@"' - $(BIN)/python -m benchmarks.calls --venvs $(VENV) $(ARGS)

bench-engine: $(VENV)/.dev $(VENV)/.peers
	$(BIN)/python -m benchmarks.speed --peers $(VENV)-peers/bin/python $(ARGS)

bench-sizes: $(VENV)/.dev $(VENV)-redraft/.ready
	$(BIN)/python -m benchmarks.sizes --venvs $(VENV) $(ARGS)

bench-record: $(VENV)/.dev
	$(BIN)/python -m benchmarks.record sqlite $(ARGS)
	$(BIN)/python -m benchmarks.record postgres $(ARGS)

up: $(VENV)/.dev
	$(BIN)/python scripts/up.py

$(VENV)/.base: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "redraft needs Python 3.11 or later. Try: make PYTHON=python3.13")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[celery,web,xlsx]'
	sh scripts/get-redis.sh $(VENV)
	touch $@

$(VENV)/.dev $(VENV)/.local: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) '.[$*]'
	touch $@

$(VENV)/.peers: $(VENV)/.base benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/python -m pip install -q -r benchmarks/peers/requirements.txt
	touch $@

$(VENV)-redraft/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -c constraints.txt -e '.[postgres]'
	touch $@

$(VENV)-%/.ready: benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -r $<
	touch $@
