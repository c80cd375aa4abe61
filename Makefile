# Targets build .venv first if they must. `make` lists them.
PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: help install bytecode train test test-slow gpu-check lint format bench bench-models check-wheel check-fork rename

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1\t\2/p' Makefile

install: $(INSTALLED) ## build .venv, with the versions that were tested

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("isotrain needs Python 3.11 to 3.14, and this is %d.%d. Choose another: make PYTHON=python3.12" % sys.version_info[:2])'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	@touch $@

train: $(INSTALLED) ## train a small GPT with ZeRO; add overrides with ARGS="seed=1"
	$(BIN)/python train.py optimizer=adamw sharding=zero $(ARGS)

# Under PYTHONDONTWRITEBYTECODE, each of the tests' many processes would compile the engine anew.
bytecode: $(INSTALLED)
	@$(BIN)/python -m compileall -q src

test: bytecode ## run the tests; choose some with ARGS="tests/zero"
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: bytecode ## run the longer tests
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m slow $(ARGS)

# It installs nothing, so that it works without a network: in .venv, or else with $(PYTHON).
gpu-check: ## try the GPU path and write a report; rehearse with DEVICE=cpu
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(wildcard $(BIN)/python),$(PYTHON)) \
		-m benchmarks.gpu_check --device $(DEVICE) $(ARGS)

lint: $(INSTALLED) ## check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED) ## fix what `make lint` can fix
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

bench: $(INSTALLED) ## time ZeRO beside DDP and FSDP2, and measure their memory; then bench-models
	$(BIN)/python benchmarks/bench.py $(or $(ARGS),default large accumulation four)
	$(if $(ARGS),,$(MAKE) bench-models)

bench-models: $(INSTALLED) ## time a large vocabulary, and fine-tuning beside TRL and the Trainer
	$(BIN)/python benchmarks/language_models.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/padding.py)
	$(if $(ARGS),,$(BIN)/python benchmarks/fine_tuning.py)

check-wheel: $(INSTALLED) ## train new projects, on isotrain from a wheel and from a git URL
	bash scripts/check_wheel.sh

check-fork: $(INSTALLED) ## rename and edit a clone, merge a change to the whole engine, and train
	bash scripts/check_fork.sh

rename: ## give src/project your own name: NAME=my_lab
	$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/rename.py "$$NAME"
