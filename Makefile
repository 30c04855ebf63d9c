# Usage: `make serve MODEL=name-or-folder ARGS="--port 8001"`
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The GPU tests use the triton version that a CUDA build of torch 2.13.0 pins. A CPU build would install a newer one.
TRITON ?= 3.7.1
WITH_TRITON := PYTHONPATH=$(VENV)/triton-$(TRITON)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
PROOFS := tests/proofs tests/engine/runner/test_graphs.py tests/engine/check tests/simulated

.PHONY: serve gpu-report test test-proofs test-compiled lint format

serve: $(VENV)/.installed
	$(BIN)/pagemill serve --fallback-model HuggingFaceTB/SmolLM2-135M-Instruct $(MODEL) $(ARGS)

# This installs nothing. It uses .venv if that exists, and otherwise $(PYTHON), which needs the engine's dependencies.
gpu-report:
	PYTHONPATH=configs/typecheck$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON)) \
		-m pagemill.engine.check --report --output gpu-report.json $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) $(addprefix --ignore=,$(PROOFS) tests/compiled) $(ARGS)

# Tests the whole GPU code path without a GPU, in Triton's interpreter and on meta tensors.
test-proofs: $(VENV)/.dev $(VENV)/triton-$(TRITON)
	$(WITH_TRITON) $(PYTEST) $(PROOFS) $(ARGS)

# Compiles the kernels for every supported GPU and inspects the output. It takes about a quarter of an hour, and needs no GPU.
test-compiled: $(VENV)/.dev $(VENV)/triton-$(TRITON)
	$(WITH_TRITON) $(BIN)/pytest -q tests/compiled $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=configs/typecheck $(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# PyPI's torch needs NVIDIA's driver 580. For an older driver, engine/start/driver.py prints the index of a compatible build.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pagemill needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	index=$$($(BIN)/python -I engine/start/driver.py) && \
		$(BIN)/pip install torch==2.13.0 $${index:+--index-url $$index} || \
		$(BIN)/pip install 'torch>=2.11,<2.14' $${index:+--index-url $$index}
	$(BIN)/pip install -e .
	touch $@

$(VENV)/triton-%: | $(VENV)/.installed
	$(BIN)/pip install -q --no-deps --target $@ triton==$*

# The tests use only dflash's model. Its dependencies are for its benchmarks, and are pinned, so they are left out.
$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install -e '.[dev]'
	$(BIN)/pip install --no-deps dflash==0.1.0
	touch $@
