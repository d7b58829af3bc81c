PYTHON ?= $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null \
	&& echo $$p && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/pip install
# On a GPU, one process's kernels would disturb the other's timings.
PROCESSES ?= $(if $(wildcard /dev/nvidiactl),0,2)

# cu130, cu128, cu126 or cpu. By default, the one that suits the driver and the cards.
export TORCH_BUILD

.PHONY: install run test test-long lint FORCE

install: .venv/.installed

run: .venv/.installed
	$(BIN)/perfcore serve $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses $(PROCESSES) --dist loadfile --no-loadscope-reorder $(ARGS)

# Also the exhaustive grids, of which `make test` runs a sample.
test-long:
	PERFCORE_LONG_TESTS=1 $(MAKE) test

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or 3.12 is needed: make PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv .venv

# Rewritten only when the choice differs, so that an unchanged one installs nothing.
.venv/requirements.txt: requirements.txt $(if $(TORCH_BUILD),FORCE) | $(BIN)/pip
	@$(BIN)/python scripts/requirements_for_gpu.py > $@.new
	@cmp -s $@.new $@ || mv $@.new $@

.venv/.installed: .venv/requirements.txt pyproject.toml
	$(INSTALL) -r .venv/requirements.txt
	$(INSTALL) --no-deps -e .
	touch $@

.venv/.installed-dev: requirements-dev.txt .venv/.installed
	grep -v '^-r ' requirements-dev.txt | $(INSTALL) -r .venv/requirements.txt -r /dev/stdin
	touch $@
