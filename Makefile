# Each target installs what it needs into .venv, and builds in $(BUILD).
PYTHON ?= python3
BUILD ?= build
CUDA_ARCHITECTURES ?= native
CMAKE_FLAGS ?=
PYTEST_FLAGS ?= -n auto --maxprocesses 8
BENCH_FLAGS ?=
WHEEL_ARCHITECTURES ?= 80;90a;100;120a
WHEEL_LIMIT_MB ?= 60
CONDA = micromamba
FUZZ_SECONDS ?= 900
FUZZ_FLAGS ?=

# Lets ccache, where there is one, share objects between checkouts.
export CCACHE_BASEDIR ?= $(CURDIR)
# ONNX Runtime reports its use unless told not to.
export ORT_DISABLE_TELEMETRY := 1

BIN := $(CURDIR)/.venv/bin
CMAKE := $(BIN)/cmake
APT = $(if $(filter 0,$(shell id -u)),,sudo) apt-get --yes -qq
RUN := PYTHONPATH=$(abspath $(BUILD))/python $(BIN)/python
CONFIGURE := $(CMAKE) -S . -G Ninja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja \
  -DPython_EXECUTABLE=$(BIN)/python $(CMAKE_FLAGS)
CONFIGURE_BUILD := $(CONFIGURE) -B $(BUILD) "-DRAPT_CUDA_ARCHITECTURES=$(CUDA_ARCHITECTURES)"
CHIP_TESTS := $(if $(WHEEL_ARCHITECTURES),rapt_chip_tests)
CUDA_FLAGS := -DRAPT_FAIL_ON_SPILL=ON -DRAPT_REQUIRE_CUDNN=ON -DRAPT_BUILD_ORT_PLUGIN=ON \
  -DRAPT_BUILD_CHIP_TESTS=$(if $(CHIP_TESTS),ON,OFF)
CONFIGURE_SANITIZED := $(CONFIGURE) -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ \
  -DRAPT_CUDA_ARCHITECTURES= -DRAPT_BUILD_TESTS=ON -DRAPT_BUILD_PYTHON=OFF -DRAPT_BUILD_ORT_PLUGIN=OFF
# The sanitizers of Clang 17 and earlier crash at the address randomisation of newer kernels.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)
NATIVE_SOURCES = $(shell find examples include integrations python src tests tools -type f \
  \( -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh' \))

.PHONY: build plugin demo test test-floors test-vllm test-aarch64 bench lint format cuda support-table check-support-table \
  wheel check-wheel check-install sanitize sanitize-address sanitize-thread fuzz clang sanitize-gpu \
  clean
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

test: .venv/has-build .venv/has-cudnn .venv/has-cute .venv/has-test
	$(CONFIGURE_BUILD) -DRAPT_BUILD_TESTS=ON -DRAPT_BUILD_MODEL_TESTS=ON -DRAPT_BUILD_ORT_PLUGIN=ON
	$(CMAKE) --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(RUN) -m pytest $(PYTEST_FLAGS)

# The front ends, with the oldest PyTorch and Transformers that the extras allow.
FLOORS := $(abspath $(BUILD))/floors
FLOORS_PYTEST := PYTHONPATH=$(abspath $(BUILD))/python $(FLOORS)/bin/pytest $(PYTEST_FLAGS) -m "not gpu"
test-floors: plugin $(FLOORS)/has-floors
	$(FLOORS_PYTEST) tests/python/api/test_options.py tests/python/robustness/test_storages.py \
	  $(addprefix tests/python/integrations/test_,autograd.py route.py stored.py tracers.py)
	$(FLOORS_PYTEST) tests/python/integrations/test_transformers.py \
	  -k "padded_forward or test_generation or decoders or bert or compiles_whole"

$(FLOORS)/has-floors: pyproject.toml .venv/has-pip
	$(BIN)/python -m venv --without-pip $(FLOORS)
	$(BIN)/python -m pip --python $(FLOORS) install --quiet --no-compile --group floors
	touch $@

# Real vLLM engines on the CPU. Its environment borrows PyTorch and Transformers from .venv, and
# leaves out the requirements that only a GPU needs.
VLLM := $(abspath $(BUILD))/vllm
VLLM_PIP := $(BIN)/python -m pip --python $(VLLM) install --quiet --no-compile
PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
test-vllm: plugin $(VLLM)/has-vllm
	PYTHONPATH=$(abspath $(BUILD))/python $(VLLM)/bin/python -m pytest tests/vllm

$(VLLM)/has-vllm: pyproject.toml .venv/has-test
	$(BIN)/python -m venv --without-pip $(VLLM)
	$(BIN)/python $(PACKAGES) > "$$($(VLLM)/bin/python $(PACKAGES))/borrowed.pth"
	$(VLLM_PIP) --no-deps --group vllm
	$(VLLM_PIP) --no-warn-conflicts --group vllm-portable
	touch $@

# The NEON kernels under an emulator. The tools come from Debian or Ubuntu, if they are missing.
test-aarch64: .venv/has-build
	@(command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64) >/dev/null || \
	  { $(APT) update && $(APT) install --no-install-recommends g++-aarch64-linux-gnu qemu-user; }
	$(CMAKE) -S tests/aarch64 -B $(BUILD)/aarch64 -G Ninja -DCMAKE_MAKE_PROGRAM=$(BIN)/ninja
	$(CMAKE) --build $(BUILD)/aarch64 --target rapt_tests
	$(BIN)/ctest --test-dir $(BUILD)/aarch64 --parallel 2 --output-on-failure --no-tests=error

# Needs a GPU, and compute-sanitizer from the CUDA toolkit.
sanitize-gpu: plugin
	$(RUN) tests/sanitize_gpu/run.py --logs $(BUILD)/sanitize-gpu

# The CPU code under AddressSanitizer with UndefinedBehaviorSanitizer, and under ThreadSanitizer.
sanitize: sanitize-address sanitize-thread

sanitize-address sanitize-thread: sanitize-%: .venv/has-build clang
	$(CONFIGURE_SANITIZED) -B $(BUILD)/$* -DRAPT_SANITIZE=$*
	$(CMAKE) --build $(BUILD)/$* --target sanitized_tests
	$(FIXED_ADDRESSES) $(BIN)/ctest --test-dir $(BUILD)/$*/tests/cpp --parallel 2 \
	  --output-on-failure --no-tests=error

# The corpus, and any input that fails, stay in $(BUILD)/fuzz. The entropic schedule would take half
# of the time.
fuzz: .venv/has-build clang
	$(CONFIGURE_SANITIZED) -B $(BUILD)/address -DRAPT_SANITIZE=address
	$(CMAKE) --build $(BUILD)/address --target rapt_fuzz
	mkdir -p $(BUILD)/fuzz/corpus
	$(FIXED_ADDRESSES) $(BUILD)/address/tests/fuzz/rapt_fuzz $(BUILD)/fuzz/corpus \
	  -artifact_prefix=$(BUILD)/fuzz/ -max_total_time=$(FUZZ_SECONDS) -timeout=60 -max_len=512 \
	  -len_control=0 -entropic=0 -print_final_stats=1 $(FUZZ_FLAGS)

# Clang and its sanitizers come from Debian or Ubuntu, if they are missing.
clang:
	@echo 'int main() {}' | clang++ -x c++ -fsanitize=address - -o /dev/null 2>/dev/null || \
	  { $(APT) update && $(APT) install --no-install-recommends clang llvm libclang-rt-dev; }

bench: plugin .venv/has-bench
	$(RUN) -m rapt bench $(BENCH_FLAGS)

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

# A wheel needs compilers for an old glibc. The other targets of the same command then use them too,
# so that the GPU code is compiled once.
MACHINE := $(shell uname -m)
TOOLCHAIN := $(abspath $(BUILD))/toolchain
CUDA_BUILD := $(BUILD)/cuda
ifneq ($(filter %wheel,$(MAKECMDGOALS)),)
CUDA_BUILD := $(BUILD)/manylinux
CUDA_FLAGS += -DCMAKE_TOOLCHAIN_FILE=$(CURDIR)/cmake/Manylinux.cmake
export RAPT_TOOLCHAIN_PREFIX := $(TOOLCHAIN)/bin/$(MACHINE)-conda-linux-gnu-
cuda: $(TOOLCHAIN)/has-compilers
endif

# Their specs would only add the toolchain's folder to each library's search path.
$(TOOLCHAIN)/has-compilers:
	@command -v $(CONDA) >/dev/null || \
	  { echo "A wheel needs $(CONDA) for its compilers; CONDA=conda or mamba names another"; exit 1; }
	rm -rf $(TOOLCHAIN)
	$(CONDA) create --yes --quiet --prefix $(TOOLCHAIN) --override-channels --channel conda-forge \
	  $(subst x86_64,64,gxx_impl_linux-$(MACHINE)=12 sysroot_linux-$(MACHINE)=2.28)
	rm $(TOOLCHAIN)/lib/gcc/*/*/specs
	touch $@

# Compiles the GPU code and tests it on made-up chips, which needs nvcc but no GPU.
cuda: .venv/has-build .venv/has-cudnn .venv/has-sass
	$(CONFIGURE) -B $(CUDA_BUILD) "-DRAPT_CUDA_ARCHITECTURES=$(WHEEL_ARCHITECTURES)" $(CUDA_FLAGS)
	$(CMAKE) --build $(CUDA_BUILD) --target rapt rapt_ort $(CHIP_TESTS)
	$(if $(CHIP_TESTS),$(CUDA_BUILD)/tests/chips/$(CHIP_TESTS) --gtest_brief=1)

support-table: cuda
	$(CMAKE) --build $(CUDA_BUILD) --target write_support_table

check-support-table: cuda
	$(CMAKE) --build $(CUDA_BUILD) --target check_support_table

# Adds the binding to that build, and leaves the wheel in dist/. auditwheel tags it if it is portable.
wheel: cuda .venv/has-wheel
	rm -rf $(BUILD)/wheel
	PATH="$(BIN):$$PATH" RAPT_CUDA_ARCHITECTURES="$(WHEEL_ARCHITECTURES)" \
	  CMAKE_ARGS="$(CMAKE_FLAGS) $(CUDA_FLAGS)" $(BIN)/python -m pip wheel . --no-deps \
	  --no-build-isolation --config-settings build-dir=$(CUDA_BUILD) --wheel-dir $(BUILD)/wheel/raw
	PATH="$(BIN):$$PATH" auditwheel repair --plat manylinux_2_28_$(MACHINE) --only-plat \
	  --wheel-dir $(BUILD)/wheel $(BUILD)/wheel/raw/*.whl
	@bytes=$$(cat $(BUILD)/wheel/*.whl | wc -c); [ $$bytes -lt $(WHEEL_LIMIT_MB)000000 ] || \
	  { echo "The wheel has $$bytes bytes; it must stay under $(WHEEL_LIMIT_MB) MB"; exit 1; }
	mkdir -p dist && cp $(BUILD)/wheel/*.whl dist

# Installs the wheel into clean environments outside the checkout, and uses it.
check-wheel: wheel
	$(BIN)/pytest tests/install/test_wheel.py --wheel $(BUILD)/wheel/*.whl

# The same for pip from a git URL, FetchContent and `cmake --install`, which build HEAD afresh.
check-install: .venv/has-build .venv/has-wheel
	$(BIN)/pytest tests/install/test_from_source.py

clean:
	rm -rf $(BUILD)

.venv/has-pip:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

# Only these wheels' C++ headers are used, so their large Python dependencies are left out.
.venv/has-cudnn .venv/has-cute: .venv/has-%: pyproject.toml .venv/has-pip
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --group $*
	touch $@

# One of the dependency groups of pyproject.toml.
.venv/has-%: pyproject.toml .venv/has-pip
	$(BIN)/python -m pip install --quiet --no-compile --group $*
	touch $@
