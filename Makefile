PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
PYTEST = -m pytest -n auto --maxprocesses 8 --dist loadgroup --no-loadscope-reorder
# Where `make check-gpu` finds python. With BIN= it uses the PATH and installs nothing.
BIN ?= $(VENV)/bin/

.PHONY: train bench test test-all test-oldest lint check-gpu rehearse-gpu

train: $(VENV)/.train
	$(VENV)/bin/fusednorm-train $(ARGS)

bench: $(VENV)/.train
	$(VENV)/bin/fusednorm-bench $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST) $(ARGS)

test-oldest: $(OLDEST)/.oldest
	$(OLDEST)/bin/python $(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

check-gpu rehearse-gpu: $(if $(BIN),$(VENV)/.dev)
	$(BIN)python -P -m fusednorm.bench.check_gpu $(if $(filter rehearse-gpu,$@),--rehearse) $(STEPS) $(ARGS)

$(VENV)/.train $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -e ".[$*]"
	touch $@

# Triton 3.6's interpreter cannot loop over a run-time bound with NumPy 2.4.
$(OLDEST)/.oldest: pyproject.toml
	test -x $(OLDEST)/bin/pip || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -e ".[dev]" "torch==2.11.*" "triton==3.6.*" "numba==0.63.*" "numpy<2.4"
	touch $@
