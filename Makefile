# Every target sets up what it needs in .venv. To use an environment you already have, offline:
#   make test PYTHON=python
VENV := .venv
PYTHON ?= $(VENV)/bin/python
export PYTHONPATH := $(CURDIR)

# $(call needs,EXTRA) is a stamp that installs an extra of pyproject.toml, if .venv is in use.
needs = $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/installed-$(1))
SOURCES = $(shell find csrc tests benchmarks examples torch_ext -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: build demo test lint bench gpu cuda-check sanitize sanitize-address sanitize-thread
.PHONY: sanitize-cpu sanitize-cpu-address sanitize-cpu-thread test-arm test-ecosystem api cpp

build: $(call needs,test)
	$(PYTHON) setup.py -q build_ext --inplace

demo: build
	$(PYTHON) examples/restore_spaces.py $(ARGS)

test: $(call needs,dev) build
	$(PYTHON) -m pytest -q $(ARGS)

# Other libraries under enable() and after convert. They are large, so CI leaves this out.
test-ecosystem: $(call needs,ecosystem) build
	$(PYTHON) -m pytest -q tests/ecosystem $(ARGS)

# Streams a WAV file through a compiled model in C++, and compares with Python. It needs CMake.
cpp: build
	cmake -S examples/cpp -B build/cpp \
	  -DCMAKE_PREFIX_PATH="$$($(PYTHON) -m torch_ext --cmake-prefix-path)"
	cmake --build build/cpp
	$(PYTHON) examples/cpp/compare.py build/cpp

api: build
	$(PYTHON) docs/make_api.py

lint: $(call needs,dev)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	PATH="$(dir $(PYTHON)):$$PATH" clang-format --dry-run -Werror $(SOURCES)

bench: $(call needs,bench) $(call needs,openvino) build
	$(PYTHON) -m benchmarks.cpu $(ARGS)

# Compiles the CUDA library, loads it and reads its machine code. It needs no GPU.
cuda-check: export TORCH_EXT_CUDA := 1
cuda-check: $(call needs,test) $(call needs,cuda-check)
	$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -m torch_ext | grep 'CUDA kernels *loaded'
	$(PYTHON) tests/machine_code.py

gpu: export TORCH_EXT_CUDA := 1
gpu: build
	$(PYTHON) -m torch_ext --check
	$(PYTHON) -m pytest -q -m cuda
	$(PYTHON) -m benchmarks.gpu $(ARGS)
	$(PYTHON) -m benchmarks.gpu_cells

sanitize: sanitize-cpu sanitize-address sanitize-thread

# The CPU kernels under a sanitizer. It sees single lanes only in the portable ones, and bfloat16
# products only in those of a processor that has them: SANITIZED=avx512 chooses.
SANITIZED ?= portable
CPU_KERNEL_TESTS := tests/kernels/test_sequence_kernels.py tests/kernels/test_frozen_kernels.py
CPU_KERNEL_TESTS += tests/kernels/test_movement_kernels.py tests/api/test_streams.py
STEP_TESTS := $(patsubst %,tests/recurrent/test_%.py,programs random_cells gallery layer)
sanitize-cpu: sanitize-cpu-address sanitize-cpu-thread
sanitize-cpu-address: FLAGS := -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize-cpu-address: RUNTIME := libasan.so
sanitize-cpu-address: TESTS := $(CPU_KERNEL_TESTS) tests/kernels/test_threads.py
sanitize-cpu-address: TESTS += $(STEP_TESTS)
sanitize-cpu-thread: FLAGS := -fsanitize=thread
sanitize-cpu-thread: RUNTIME := libtsan.so
sanitize-cpu-thread: TESTS := tests/kernels/test_threads.py tests/kernels/test_frozen_kernels.py
sanitize-cpu-thread: TESTS += tests/recurrent/test_layer.py
sanitize-cpu-thread: TESTS += -k 'thread_count or several or teams or threads_and_spans'
sanitize-cpu-address sanitize-cpu-thread: sanitize-cpu-%: $(call needs,test)
	CXXFLAGS='-O1 -g1 $(FLAGS)' LDFLAGS='$(FLAGS)' TORCH_EXT_CPU=$(SANITIZED) TORCH_EXT_CUDA=0 \
	  $(PYTHON) setup.py -q build_ext --build-lib build/$* --build-temp build/$*
	LD_PRELOAD="$$($(CXX) -print-file-name=$(RUNTIME)) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1 \
	OMP_NUM_THREADS=1 _TORCH_EXT_CPU_LIBRARY=$$(echo build/$*/torch_ext/_kernels_$(SANITIZED).*so) \
	  $(PYTHON) -m pytest -qxs -m 'not cuda' $(TESTS) $(ARGS)

# Cross-builds the kernels and tests them under qemu, which needs Debian's qemu-user and
# g++-aarch64-linux-gnu. To be done in minutes it leaves out the slowest tests, and a processor
# without the dot products gets only the tests of the products.
ARM := $(CURDIR)/build/arm
ARM_WITH_DOTS := max,sve=off,pauth=off
# torch's own wheel does not start on qemu's older processors.
ARM_WITHOUT_DOTS := a64fx
arm_tests = PYTHONPATH=$(CURDIR):$(ARM)/root/site OMP_NUM_THREADS=1 \
  _TORCH_EXT_CPU_LIBRARY=$$(echo $(ARM)/torch_ext/_kernels_portable.*so) \
  qemu-aarch64 -cpu $(1) -L $(ARM)/root $(ARM)/root/usr/bin/python3 -m pytest -x -m 'not cuda'
$(ARM)/root/ready: | $(call needs,test)
	tests/arm/prepare.sh $(@D) $(PYTHON)

test-arm: $(ARM)/root/ready
	CXX=aarch64-linux-gnu-g++ LDFLAGS=-L$(ARM)/root/site/torch/lib TORCH_EXT_CUDA=0 TORCH_EXT_CPU= \
	  $(PYTHON) setup.py -q build_ext --build-lib $(ARM) --build-temp $(ARM)
	$(call arm_tests,$(ARM_WITH_DOTS)) $(CPU_KERNEL_TESTS) $(ARGS) \
	  -k 'not (gradcheck or test_empty or sequence_kernels and random_options)'
	$(call arm_tests,$(ARM_WITHOUT_DOTS)) tests/kernels/test_frozen_kernels.py -k 'not teams' $(ARGS)

# The CUDA kernels, compiled for the host, under a sanitizer.
STEP_PROGRAM_TESTS := $(patsubst %,tests/recurrent/test_%.py,gallery programs random_cells)
host_tests = LD_PRELOAD="$$($(CXX) -print-file-name=$(RUNTIME)) $$($(CXX) -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 TSAN_OPTIONS=halt_on_error=1 \
  OMP_NUM_THREADS=1 TORCH_EXT_FUZZ=100 _TORCH_EXT_CPU_LIBRARY=build/cuda_host/$*/cuda_host.so \
  $(PYTHON) -m pytest -qxs -m 'kernels and not cuda and not races $(MARKS)'
sanitize-address: RUNTIME := libasan.so
sanitize-thread: RUNTIME := libtsan.so
sanitize-thread: MARKS := and not crowded
sanitize-address sanitize-thread: sanitize-%: $(call needs,test)
	$(MAKE) -s -C tests/cuda_host PYTHON=$(shell $(PYTHON) -c 'import sys; print(sys.executable)') SANITIZER=$*
	$(host_tests) tests/kernels $(STEP_PROGRAM_TESTS) $(ARGS)
	TORCH_EXT_CUDA_DRIVER=stepwise $(host_tests) $(STEP_PROGRAM_TESTS) $(ARGS)

$(VENV)/installed-base: pyproject.toml
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install -q 'setuptools>=77' 'torch>=2.10' numpy
	touch $@

# Without its dependencies, one of which is a telemetry client.
$(VENV)/installed-openvino: $(VENV)/installed-base
	$(VENV)/bin/pip install -q --no-deps openvino
	touch $@

# pip would build the kernels a second time to install '.[EXTRA]', so it only gets the list.
$(VENV)/installed-%: $(VENV)/installed-base
	$(PYTHON) setup.py -q egg_info
	awk '/^\[/ { split(substr($$0, 2, length($$0) - 2), head, ":"); next } \
	  head[1] == "$*" && NF { print $$0 (head[2] ? ";" head[2] : "") }' \
	  torch_ext.egg-info/requires.txt > $@.txt
	$(VENV)/bin/pip install -q -r $@.txt
	touch $@
