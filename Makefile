# Each target does its own set-up, in .venv, on a machine that has only Python and make.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SOURCE := api graph partitioner profiles providers runtime scheduler tuner
BENCHMARKS ?= $(filter-out export genai_peer harness nncf_peer peers real suite,$(basename $(notdir $(wildcard benchmarks/*.py))))
LAVAPIPE := $(CURDIR)/$(VENV)/lavapipe

export ORT_DISABLE_TELEMETRY ?= 1
export OPENVINO_TELEMETRY_OPTOUT ?= 1
# Without this, pyright asks the network for a newer release of itself.
export PYRIGHT_PYTHON_IGNORE_WARNINGS := 1
# The install skips compiling, so modules must keep their bytecode once they have been imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint format bench drivers clean
.DELETE_ON_ERROR:

# The editable install is a tree of links under build/, one a file. It is therefore made again whenever
# the set of source files changes, and the stamps that record it are kept beside it.
STATE := $(firstword $(shell \
	{ pwd; cat pyproject.toml constraints.txt; find $(SOURCE) -type f ! -name '*.pyc' | sort; } | cksum))
INSTALLED := build/installed-$(STATE)
INSTALLED_DEV := build/installed-dev-$(STATE)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile \
	--constraint constraints.txt --config-settings editable_mode=strict --editable
FIND_DRIVER := for driver in "$(LAVAPIPE)"/share/vulkan/icd.d/lvp_icd.*.json; do \
	[ ! -f "$$driver" ] || export TRIVIUM_TEST_VULKAN_DRIVER="$${TRIVIUM_TEST_VULKAN_DRIVER:-$$driver}"; done

demo: $(INSTALLED)
	$(BIN)/trivium demo

# Installing and type checking use one core each, so other work runs beside them.
test:
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

# Files start in the order of their names. The default order leaves the slowest to the end, on one core.
pytest: $(INSTALLED_DEV) drivers
	@$(FIND_DRIVER); $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(TESTS)

lint: $(INSTALLED_DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

format: $(INSTALLED_DEV)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(INSTALLED_DEV) drivers
	@$(INSTALL) '.[bench]'
	$(BIN)/python benchmarks/suite.py
	@$(FIND_DRIVER); failed=; \
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || failed="$$failed $$name"; done; \
	[ -z "$$failed" ] || { echo "Failed, or missed a target:$$failed" >&2; exit 1; }

drivers: $(VENV)/pyvenv.cfg
	@sh .ci/drivers "$(LAVAPIPE)"

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Trivium needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): $(VENV)/pyvenv.cfg
	@echo "Installing Trivium in $(VENV)"
	@rm -f build/installed-*
	@$(INSTALL) .
	@touch $@

$(INSTALLED_DEV): $(VENV)/pyvenv.cfg
	@echo "Installing Trivium and its development tools in $(VENV)"
	@rm -f build/installed-*
	@$(INSTALL) '.[dev]'
	@touch $@ $(INSTALLED)
