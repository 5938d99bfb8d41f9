# Each target does its own set-up, inside this folder.
PYTHON ?= python3
BIN := .venv/bin
# The latest release. The proto may only add to it.
RELEASED := f749c98b9d6d2d4fccb0e715774f5703c26c2860
USER_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# Compiling only the modules that get imported, when they are, halves the set-up.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-cuda test-ecosystem lint format demo bench gpu-bundle gpu-check families soak hosts stubs setup pins test-floor grpcurl

test: lint grpcurl
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# A part of `test`. Without a GPU it runs on a simulated one.
test-cuda: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile tests/cuda

lint: setup .tools/stubs/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	scripts/breaking.sh $(RELEASED)
	scripts/stubs.sh --check
	$(BIN)/lint-imports
	$(BIN)/mypy

format: setup
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/buf format --write

demo: setup
	$(BIN)/python examples/demo.py

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

# These two need no .venv. See docs/gpu.md.
gpu-bundle gpu-check: export PATH := $(USER_PATH)
gpu-bundle gpu-check:
	@PYTHON='$(PYTHON)' scripts/$@.sh

families: setup
	$(BIN)/python -m tests.families

soak: setup
	$(BIN)/python -m tests.soak

# It needs root and iproute2, for network namespaces.
hosts: setup
	$(BIN)/python -m tests.hosts

stubs: .tools/stubs/.ready
	scripts/stubs.sh

setup: .venv/.ready

grpcurl:
	@scripts/grpcurl.sh

# Records the versions that are in .venv now.
pins:
	{ echo "# The versions for development, as constraints. Written by 'make pins'."; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//'; } >requirements/dev.txt

# TRL and Ray have floors of their own, so their tests are left out.
test-floor: .venv-floor/.ready grpcurl
	.venv-floor/bin/python -m pytest $(FLOOR_TESTS)

FLOOR_TESTS ?= --ignore tests/trl --ignore tests/cluster

# Each stack gets an environment of its own, since its pins conflict with ours. Those with the light
# client run their servers from .venv. The package is installed afresh, as a user would get it.
STACKS ?= $(basename $(notdir $(wildcard requirements/ecosystem/*.txt)))
ENVS ?= .
WHOLE_PACKAGE := ".[http,trl]"
package_for = $(if $(filter openenv,$1),$(WHOLE_PACKAGE),./clients)

test-ecosystem: $(STACKS:%=test-ecosystem-%)

test-ecosystem-%: setup $(ENVS)/.venv-%/.ready
	$(ENVS)/.venv-$*/bin/python -m pip install --quiet --no-deps --force-reinstall $(call package_for,$*)
	ROLLOUT_SERVER_PYTHON=$(abspath $(BIN))/python $(ENVS)/.venv-$*/bin/pytest tests/ecosystem/$*

.PRECIOUS: $(ENVS)/.venv-%/.ready
$(ENVS)/.venv-%/.ready: requirements/ecosystem/%.txt pyproject.toml clients/pyproject.toml
	@$(NEW_VENV)
	$(@D)/bin/python -m pip install --no-compile --requirement $< $(call package_for,$*) pytest pytest-timeout
	@touch $@

NEW_VENV = test -x $(@D)/bin/python || { \
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "This needs Python 3.11 or newer. Name one, as in: make test PYTHON=python3.11")' \
	&& $(PYTHON) -m venv $(@D); }

.venv/.ready: pyproject.toml requirements/dev.txt
	@$(NEW_VENV)
	$(BIN)/python -m pip install --no-compile --constraint requirements/dev.txt --editable ".[dev]"
	@touch $@

.venv-floor/.ready: pyproject.toml requirements/floor.txt
	@$(NEW_VENV)
	$(@D)/bin/python -m pip install --requirement requirements/floor.txt --editable .
	$(@D)/bin/python -m pip install --no-deps --constraint requirements/dev.txt trl  # For its chat templates.
	@touch $@

.tools/stubs/.ready: requirements/stubs.txt
	@$(NEW_VENV)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@
