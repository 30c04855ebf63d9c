# `make serve MODEL=name-or-folder ARGS="--port 8001"`
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The triton that a CUDA build of torch 2.13.0 pins. A CPU build gets a newer one.
TRITON ?= 3.7.1
WITH_TRITON := PYTHONPATH=$(VENV)/triton-$(TRITON)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
PROOFS := tests/proofs tests/engine/runner/test_graphs.py tests/engine/check tests/simulated

.PHONY: serve gpu-report test test-proofs test-compiled lint format

serve: $(VENV)/.installed
	$(BIN)/pagemill serve --fallback-model HuggingFaceTB/SmolLM2-135M-Instruct $(MODEL) $(ARGS)

# This installs nothing. It takes the project's environment if there is one, and else any Python with the engine's packages.
gpu-report:
	PYTHONPATH=configs/typecheck$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON)) \
		-m pagemill.engine.check --report --output gpu-report.json $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) $(addprefix --ignore=,$(PROOFS) tests/compiled) $(ARGS)

# The GPU path as a whole, in Triton's interpreter and on meta tensors.
test-proofs: $(VENV)/.dev $(VENV)/triton-$(TRITON)
	$(WITH_TRITON) $(PYTEST) $(PROOFS) $(ARGS)

# What Triton's compiler makes of the kernels, for every card. It takes about a quarter of an hour, and needs no GPU.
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

# PyPI's torch needs NVIDIA's driver 580. For an older one, engine/start/driver.py names the index with a build that fits.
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

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install -e '.[dev]'
	touch $@
