# `make serve MODEL=name-or-folder ARGS="--port 8001"`
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test test-compiled lint format

serve: $(VENV)/.installed
	$(BIN)/pagemill serve --fallback-model HuggingFaceTB/SmolLM2-135M-Instruct $(MODEL) $(ARGS)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --ignore tests/compiled $(ARGS)

# What Triton's compiler makes of the kernels, for every card. It takes some minutes, and needs no GPU.
test-compiled: $(VENV)/.dev
	$(BIN)/pytest -q tests/compiled $(ARGS)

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
		$(BIN)/pip install 'torch>=2.11,<2.15' $${index:+--index-url $$index}
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install -e '.[dev]'
	touch $@
