# `make demo` and `make test` each do all the set-up that they need.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# One worker a core, so one thread a worker. TESTS narrows the run: make test TESTS=tests/jit
test: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(TESTS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml constraints-dev.txt
	@command -v $(firstword $(CXX)) >/dev/null || \
		{ echo "opbuild needs a C++ compiler. Install one: apt install g++"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --constraint constraints-dev.txt --editable ".[dev,cuda]"
	touch $@
