# Each target installs what it needs into .venv, and builds in $(BUILD).
PYTHON ?= python3
BUILD ?= build
CUDA_ARCHITECTURES ?= native
CMAKE_FLAGS ?=
PYTEST_FLAGS ?= -n auto --maxprocesses 8
BENCH_FLAGS ?=

BIN := $(CURDIR)/.venv/bin
CMAKE := $(BIN)/cmake
RUN := PYTHONPATH=$(abspath $(BUILD))/python $(BIN)/python
CONFIGURE := $(CMAKE) -S . -G Ninja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
  -DPython_EXECUTABLE=$(BIN)/python $(CMAKE_FLAGS)
CONFIGURE_BUILD := $(CONFIGURE) -B $(BUILD) "-DRAPT_CUDA_ARCHITECTURES=$(CUDA_ARCHITECTURES)"
NATIVE_SOURCES = $(shell find bench examples include ort python src tests -type f \
  \( -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh' \))

.PHONY: build plugin demo test bench lint format cuda clean
.NOTPARALLEL:

build: .venv/has-build .venv/has-cudnn
	$(CONFIGURE_BUILD) -DRAPT_BUILD_ORT_PLUGIN=OFF
	$(CMAKE) --build $(BUILD) --target _native

# The package with its ONNX Runtime plugin, whose headers may have to be downloaded.
plugin: .venv/has-build .venv/has-cudnn .venv/has-ort
	$(CONFIGURE_BUILD) -DRAPT_BUILD_ORT_PLUGIN=ON
	$(CMAKE) --build $(BUILD) --target _native rapt_ort

demo: build
	$(RUN) examples/demo.py

test: .venv/has-build .venv/has-cudnn .venv/has-test
	$(CONFIGURE_BUILD) -DRAPT_BUILD_TESTS=ON -DRAPT_BUILD_ORT_PLUGIN=ON
	$(CMAKE) --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(RUN) -m pytest $(PYTEST_FLAGS)

bench: plugin .venv/has-bench
	$(RUN) -m bench $(BENCH_FLAGS)

# clang-tidy cannot parse this CUDA, so it sees a build that has none.
lint: .venv/has-build .venv/has-ort .venv/has-lint
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(CONFIGURE) -B $(BUILD)/lint -DRAPT_CUDA_ARCHITECTURES= -DRAPT_BUILD_TESTS=ON \
	  -DRAPT_BUILD_ORT_PLUGIN=ON
	$(BIN)/python .ci/tidy.py $(BIN)/clang-tidy $(BUILD)/lint

format: .venv/has-lint
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

# Compiles the GPU code, which needs nvcc but no GPU, and fails if a tuned kernel spills registers.
cuda: .venv/has-build .venv/has-cudnn
	$(CONFIGURE) -B $(BUILD)/cuda "-DRAPT_CUDA_ARCHITECTURES=80;90a" -DRAPT_FAIL_ON_SPILL=ON \
	  -DRAPT_REQUIRE_CUDNN=ON -DRAPT_BUILD_ORT_PLUGIN=ON
	$(CMAKE) --build $(BUILD)/cuda --target rapt rapt_ort

clean:
	rm -rf $(BUILD)

.venv/has-pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

# Only this wheel's C++ headers are used, so its large Python dependencies are left out.
.venv/has-cudnn: pyproject.toml .venv/has-pip
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --group cudnn
	touch $@

# One of the dependency groups of pyproject.toml.
.venv/has-%: pyproject.toml .venv/has-pip
	$(BIN)/python -m pip install --quiet --no-compile --group $*
	touch $@
