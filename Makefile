# `make demo` and `make test` do all the set-up on a fresh clone. docs/contributing.md has the other targets.
PYTHON ?= python3
BUILD ?= build/cmake
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# Given to CMake on every run, so that its cache never keeps what `make demo` chose.
LOGITCHECK_CUDA ?= AUTO
# The oldest CUDA that knows sm_100. The wheel holds its runtime, so a newer one would need a newer driver.
WHEEL_CUDA ?= 12.8
WHEEL_ARCHS ?= 8.0 9.0 10.0+PTX

BIN := $(CURDIR)/.venv/bin
# Not exported for gpu-check, which uses the environment that is already there.
IN_VENV := PATH="$(BIN):$$PATH"
CMAKE := $(IN_VENV) cmake
CTEST := $(IN_VENV) ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $(JOBS)
# One thread a worker: torch's idle threads spin, and would take the other workers' cores.
PYTEST := $(IN_VENV) OMP_NUM_THREADS=1 pytest -q -rfEs --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile
TOOLCHAIN := $(CURDIR)/build/toolchain-$(WHEEL_CUDA)
WHEEL_CXX := $(TOOLCHAIN)/bin/x86_64-conda-linux-gnu-g++
HAS_CUDA = $(BIN)/python -c 'import sys, logitcheck; sys.exit(not logitcheck.build_info()["cuda_archs"])'
HAS_CARD = $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
CXX_SOURCES = $(shell find kernels csrc python tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test test-slow test-all build build-tests kernel-report wheel install-check gpu-check benchmark \
  docs manual-check lint format clean

# CUDA is most of the build, so it is left out unless there is a card to use it, or it is already built.
demo: .venv/tools
	@if [ -e $(BUILD)/kernels/liblogitcheck_cuda.a ] || $(HAS_CARD); then $(MAKE) build; \
	  else $(MAKE) build LOGITCHECK_CUDA=$${LOGITCHECK_CUDA:-OFF}; fi
	$(BIN)/logitcheck demo

test: build-tests
	$(CTEST) --label-exclude slow
	$(PYTEST) -m 'not slow'
	@if $(HAS_CUDA); then \
	  $(PYTEST) --emulated-module $(BUILD)/emulated tests/python/ops tests/python/dumps/test_difference.py; \
	else echo "This build has no CUDA: its kernels are not tested"; fi

test-slow: build-tests
	$(CTEST) --label-regex slow
	$(PYTEST) -m slow --no-loadscope-reorder

test-all: test test-slow

docs: .venv/development
	$(IN_VENV) mkdocs build --strict

manual-check: .venv/development build
	$(IN_VENV) pytest -q tests/python/manual_check.py $(ARGS)

kernel-report: .venv/development build
	$(CMAKE) $(BUILD) -DLOGITCHECK_TESTS=ON
	$(CMAKE) --build $(BUILD) --parallel $(JOBS) --target kernel-report

# By way of the sdist, so that nothing left in this tree gets in. Importing torch loads its libraries.
wheel: .venv/development $(TOOLCHAIN)/installed
	rm -rf build/wheel
	$(IN_VENV) CXX=$(WHEEL_CXX) CUDAHOSTCXX=$(WHEEL_CXX) CUDACXX=$(TOOLCHAIN)/bin/nvcc LOGITCHECK_CUDA=ON \
	  TORCH_CUDA_ARCH_LIST="$(WHEEL_ARCHS)" MAX_JOBS=$(JOBS) python -m build --no-isolation --outdir build/wheel/raw
	$(IN_VENV) auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --exclude 'libtorch*.so' \
	  --wheel-dir build/wheel build/wheel/raw/*.whl
	mkdir -p dist
	cp build/wheel/*.whl dist

# The compiler links against glibc 2.28, as torch's wheels do. It must not write its own folder into the module.
$(TOOLCHAIN)/installed:
	micromamba create -y -q -p $(TOOLCHAIN) -c conda-forge cuda-nvcc=$(WHEEL_CUDA) gxx_linux-64=12 sysroot_linux-64=2.28
	sed -i 's/%{!static:-rpath [^}]*}//' $(TOOLCHAIN)/lib/gcc/*/*/specs
	touch $@

install-check: build-tests wheel
	$(IN_VENV) python tests/install_check.py --build $(BUILD) --wheel build/wheel/*.whl \
	  --archs $(WHEEL_ARCHS) $(ARGS)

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
	  -DLOGITCHECK_CUDA=$(LOGITCHECK_CUDA) -DTORCH_CUDA_ARCH_LIST="$(TORCH_CUDA_ARCH_LIST)"
	$(CMAKE) --build $(BUILD) --parallel $(JOBS) --target _C
	$(CMAKE) --install $(BUILD) --component python --prefix python/logitcheck

build-tests: .venv/development build
	$(CMAKE) $(BUILD) -DLOGITCHECK_TESTS=ON
	$(CMAKE) --build $(BUILD) --parallel $(JOBS)

# Prints a list of requirements from pyproject.toml.
requirements = $(BIN)/python -c 'import tomli; p = tomli.load(open("pyproject.toml", "rb")); print(*$(1), sep="\n")'

.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip tomli
	$(call requirements,p["build-system"]["requires"]) > .venv/build.txt
	$(BIN)/pip install --requirement .venv/build.txt
	touch $@

.venv/installed: .venv/tools setup.py
	$(IN_VENV) LOGITCHECK_CUDA=$(LOGITCHECK_CUDA) LOGITCHECK_BUILD_DIR=$(BUILD) MAX_JOBS=$(JOBS) \
	  pip install --no-build-isolation --editable .
	touch $@

.venv/development: .venv/installed
	$(call requirements,[r for extra in p["project"]["optional-dependencies"].values() for r in extra]) \
	  > .venv/development.txt
	$(BIN)/pip install --requirement .venv/development.txt
	touch $@

clean:
	rm -rf build python/logitcheck/_C*.so
