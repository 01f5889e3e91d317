# The test cluster runs the system's Python on this environment's packages, so the two must match.
PYTHON ?= /usr/bin/python3
BIN := .venv/bin
WORKERS ?= 6
TORCH := $(or $(RIG_TOOLS),/opt/aicrun-tools)-torch

.PHONY: test test-all test-vm lint demo bench bench-vm simulate chaos fuzz tools

test: tools
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -q -m 'not thorough' $(ARGS)

test-all: tools
	-[ -d $(TORCH) ] || micromamba create -y -q -p $(TORCH) --override-channels -c conda-forge 'pytorch=*=cpu_generic*' numpy
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -q $(ARGS)

test-vm: tools
	tests/vm/vm install
	$(BIN)/pytest -v --timeout=1800 tests/vm $(ARGS)

bench-vm: tools
	tests/vm/vm install
	$(BIN)/python -m tests.vm.bench $(ARGS)

lint: tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck -ax .ci/run scripts/*/*.sh tests/rig/rig tests/rig/oracle/build tests/rig/oracle/open-nodes
	shellcheck -ax tests/vm/vm tests/vm/guest/* tests/rig/github/*.sh tests/rig/github/actions/*.sh

demo bench: tools
	$(BIN)/python -m tests.$@ $(ARGS)

simulate: tools
	$(BIN)/python -m tests.simulation $(or $(ARGS),10000)
	$(BIN)/python -m tests.simulation.crowd

chaos: tools
	$(BIN)/python -m tests.simulation 10000
	WORKERS=$(WORKERS) $(BIN)/python -m tests.chaos writes
	WORKERS=$(WORKERS) $(BIN)/python -m tests.chaos $(or $(ARGS),0 300)

fuzz: tools
	$(BIN)/pip install --quiet atheris
	for target in options gres scontrol hostlist records; do \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=$(or $(ARGS),180) || exit; done

tools:
	@[ "$$(id -u)" != 0 ] || tests/rig/rig install || echo "The test cluster could not be installed."
	@$(MAKE) --no-print-directory -s $(BIN)/pytest

$(BIN)/pytest: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
