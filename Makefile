# Each target does all the set-up that it needs.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints-dev.txt
PEERS ?= $(VENV)/peers
NATIVE = $(shell git ls-files '*.h' '*.cuh' '*.cu' '*.cpp' ':!tests/jit/format1')
# A few minutes of tests that between them use every dependency.
QUICK := tests/test_private_torch_names.py tests/cli/test_cache.py tests/cli/test_doctor.py \
	tests/plugin/test_selection.py tests/jit/cache/test_concurrency.py tests/jit/triton \
	tests/ops/attention/test_front.py tests/models/test_optimize.py \
	tests/models/families tests/jit/shipping/test_wheels.py \
	tests/deepcompile/integrations/test_stock_methods.py
SUBSET = PEERS= TESTS="$(or $(TESTS),$(QUICK))"

.PHONY: demo test lint test-lowest test-newest

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# One worker a core, so one thread a worker. Tests start many processes, which bytecode speeds up.
# TESTS narrows the run: make test TESTS=tests/jit
test: $(VENV)/.installed $(PEERS)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
		$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(TESTS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every ">=" of pyproject.toml becomes "==". Each of these two installs a CUDA build of torch.
test-lowest:
	mkdir -p .venv-lowest
	grep -oE '"[a-z-]+>=[0-9.]+' pyproject.toml | tr -d '"' | sed 's/>=/==/' > .venv-lowest/pins.txt
	$(MAKE) test VENV=.venv-lowest CONSTRAINTS=.venv-lowest/pins.txt $(SUBSET)

test-newest:
	rm -rf .venv-newest
	$(MAKE) test VENV=.venv-newest CONSTRAINTS=/dev/null $(SUBSET)

$(VENV)/.installed: pyproject.toml constraints-dev.txt
	@command -v $(firstword $(CXX)) >/dev/null || \
		{ echo "opbuild needs a C++ compiler. Install one: apt install g++"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --constraint $(CONSTRAINTS) --editable ".[dev,cuda]"
	touch $@

# Apart from the rest, because accelerate and transformers import deepspeed wherever they find it.
$(VENV)/peers: $(VENV)/.installed
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --upgrade --no-deps --no-build-isolation --target $@ \
		--constraint constraints-dev.txt deepspeed einops hjson msgpack py-cpuinfo
	touch $@
