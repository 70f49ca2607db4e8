# Builds the CUDA sources for the host, into a library that replaces the CPU kernels.
#   make -C tests/cuda_host PYTHON=... [SANITIZER=address|thread]
PYTHON ?= python3
SANITIZER ?= none
CSRC := ../../csrc
BUILD := ../../build/cuda_host
TORCH := $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")

FLAGS := -std=c++20 -O1 -fPIC -fvisibility=hidden -MMD -MP -I. -I$(CSRC)
TORCH_FLAGS := -DTORCH_TARGET_VERSION=0x020a000000000000 -I$(TORCH)/include
ifneq ($(SANITIZER),none)
SANITIZE := -g1 -fsanitize=$(SANITIZER)
endif
# A misaligned access is a fault on a device.
KERNEL_FLAGS := $(SANITIZE) -fsanitize=alignment -fsanitize-undefined-trap-on-error -fno-strict-aliasing

OPS := $(filter-out %/device_cuda.cpp,$(wildcard $(CSRC)/ops/*.cpp $(CSRC)/program/*.cpp))
OBJECTS := $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard *.cpp)) $(BUILD)/ops.o
OBJECTS += $(patsubst $(CSRC)/cuda/%.cu,$(BUILD)/$(SANITIZER)/%.o,$(wildcard $(CSRC)/cuda/*.cu $(CSRC)/cuda/*/*.cu))

$(BUILD)/$(SANITIZER)/cuda_host.so: $(OBJECTS)
	$(CXX) -shared $(SANITIZE) $^ -L$(TORCH)/lib -ltorch_cpu -o $@

$(BUILD)/$(SANITIZER)/%.o: $(CSRC)/cuda/%.cu
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(KERNEL_FLAGS) -x c++ -c $< -o $@

# As one source, since torch's headers take longer to compile than the ops do.
$(BUILD)/ops.o: $(OPS)
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O0 $(TORCH_FLAGS) $(addprefix -include ,$(OPS)) -x c++ -c /dev/null -o $@

$(BUILD)/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O3 $(TORCH_FLAGS) -fcf-protection=none -c $< -o $@

-include $(OBJECTS:.o=.d)
