# `make demo` and `make test` do all the set-up on a fresh clone. docs/contributing.md has the other targets.
PYTHON ?= python3
BUILD ?= build/cmake
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

BIN := $(CURDIR)/.venv/bin
# Not exported for gpu-check, which uses the environment that is already there.
IN_VENV := PATH="$(BIN):$$PATH"
CMAKE := $(IN_VENV) cmake
CTEST := $(IN_VENV) ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $(JOBS)
PYTEST := $(IN_VENV) pytest -q -rfEs --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile
HAS_CUDA = $(BIN)/python -c 'import sys, logitcheck; sys.exit(not logitcheck.build_info()["cuda_archs"])'
CXX_SOURCES = $(shell find kernels csrc tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test test-cpu test-cuda build build-tests kernel-report install-check gpu-check benchmark lint format clean

demo: build
	$(BIN)/logitcheck demo

test: test-cpu
	@if $(HAS_CUDA); then $(MAKE) test-cuda; else echo "nvcc was not found: the CUDA kernels are not tested"; fi

test-cpu: build-tests
	$(CTEST) --label-regex cpu
	$(PYTEST)

test-cuda: build-tests
	$(CTEST) --label-regex 'cuda|gpu'
	$(PYTEST) --emulated-module $(BUILD)/emulated tests/python/ops tests/python/dumps/test_difference.py

kernel-report: .venv/development build
	$(CMAKE) $(BUILD) -DLOGITCHECK_TESTS=ON
	$(CMAKE) --build $(BUILD) --parallel $(JOBS) --target kernel-report

install-check: build-tests
	$(IN_VENV) python tests/install_check.py --build $(BUILD) $(ARGS)

gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

benchmark: build
	$(BIN)/python benchmarks/operators.py $(ARGS)

lint: build-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python tests/clang_tidy.py $(BUILD)

format: .venv/development
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@clang-format -i $(CXX_SOURCES)

build: .venv/installed
	$(CMAKE) -S . -B $(BUILD) -G Ninja -DPython_EXECUTABLE=$(BIN)/python \
	  -DTORCH_CUDA_ARCH_LIST="$(TORCH_CUDA_ARCH_LIST)"
	$(CMAKE) --build $(BUILD) --parallel $(JOBS) --target _C
	$(CMAKE) --install $(BUILD) --component python --prefix python/logitcheck

build-tests: .venv/development build
	$(CMAKE) $(BUILD) -DLOGITCHECK_TESTS=ON
	$(CMAKE) --build $(BUILD) --parallel $(JOBS)

# Prints a list of requirements from pyproject.toml.
requirements = $(BIN)/python -c 'import tomli; p = tomli.load(open("pyproject.toml", "rb")); print(*$(1), sep="\n")'

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip tomli
	$(call requirements,p["build-system"]["requires"]) > .venv/build.txt
	$(BIN)/pip install --requirement .venv/build.txt
	$(IN_VENV) LOGITCHECK_BUILD_DIR=$(BUILD) MAX_JOBS=$(JOBS) pip install --no-build-isolation --editable .
	touch $@

.venv/development: .venv/installed
	$(call requirements,[r for extra in p["project"]["optional-dependencies"].values() for r in extra]) \
	  > .venv/development.txt
	$(BIN)/pip install --requirement .venv/development.txt
	touch $@

clean:
	rm -rf build python/logitcheck/_C*.so
