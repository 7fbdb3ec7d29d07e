# docs/development.md describes these targets. Each target installs what it needs.

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# uv installs no bytecode, so with this variable set, every engine would compile Paddle anew.
unexport PYTHONDONTWRITEBYTECODE

# The Python scripts in hack/, which ruff would miss because their names do not end in .py.
SCRIPTS = $(shell grep -lsE '^.!.*python' hack/* | grep -v '\.py$$')
CLUSTER = $(PYTHON) hack/cluster
SUBMAKE = $(MAKE) --no-print-directory
# tests/cluster/scheduling.py explains how the cluster tests share one cluster.
WORKERS ?= 4
PARALLEL = --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder

.PHONY: help demo demo-mtp up down setup lint test test-host test-cluster test-slow test-gpu chaos bench crds constraints
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-13s %s\n", $$1, $$2}'

demo: ## Serve a real answer from a real cluster, then clean up
	@$(PYTHON) hack/demo

demo-mtp: ## The same with MTP drafts, after fitting a head once
	@$(PYTHON) hack/demo --mtp

up: ## Start the cluster with this checkout installed, or bring it up to date
	@$(CLUSTER) install

down: ## Remove the cluster
	@$(CLUSTER) down

setup: ## Make .venv, with the test tools, kubectl and helm
	@$(PYTHON) hack/setup

# The host tests keep the cores busy, and these cluster tests mostly wait, so they share the time.
test: setup ## Lint, and run every test but the slow ones
	@$(PYTHON) hack/side-by-side "$(SUBMAKE) lint test-host" "$(SUBMAKE) test-cluster"

lint: setup ## Check style, types, import rules and the chart
	"$(BIN)/ruff" check . $(SCRIPTS)
	"$(BIN)/ruff" format --check . $(SCRIPTS)
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/helm" lint --strict charts/pdserve --values hack/dev-values.yaml

test-host: setup ## Run the tests that need no cluster
	"$(BIN)/pytest" --numprocesses=auto --maxprocesses=4 --dist=loadfile tests/unit tests/runtime tests/gpu

test-cluster: setup ## Run the tests on the cluster, but for the slow ones
	$(CLUSTER) with pytest tests/cluster -m "not slow"

test-slow: setup ## Run the slow tests on the cluster, the upgrade test among them
	$(CLUSTER) with --previous-release pytest tests/cluster -m slow $(PARALLEL)

test-gpu: setup ## Run the tests that need a GPU
	"$(BIN)/pytest" tests/gpu

FAULTS ?= 205
SEED ?= 1
chaos: setup ## Inject FAULTS faults under load on the cluster, chosen by SEED
	$(CLUSTER) with python -m benchmarks.chaos $(FAULTS) $(SEED)

bench: setup ## Run the benchmarks, or those named in ONLY="..."
	@$(PYTHON) hack/bench $(ONLY)

crds: setup ## Regenerate the CRDs and the generated docs
	"$(BIN)/python" hack/generate-crds

constraints: ## Pin new dependencies in constraints.txt
	@$(PYTHON) hack/pin-constraints
