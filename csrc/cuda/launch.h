// Launching kernels on PyTorch's current stream. A kernel is any object with a __device__ call
// operator, and every block has kThreads threads.
#pragma once

#include <assert.h>
#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "core/runtime.h"
#include "cuda/instructions.h"

namespace torch_ext::cuda {

constexpr int kThreads = 256, kWarp = 32;

// Shared memory starts with a slot per warp, which cuda/block.h uses; the rest is the kernel's.
constexpr int64_t kReservedShared = kThreads / kWarp * 8;

template <class T>
TE_DEVICE T* shared_memory() {
  return reinterpret_cast<T*>(shared_bytes() + kReservedShared);
}

inline void check(cudaError_t status) {
  TE_CHECK(status != cudaErrorNoKernelImageForDevice,
           "torch_ext was not built for this GPU: rebuild with its architecture in "
           "TORCH_CUDA_ARCH_LIST");
  TE_CHECK(status != cudaErrorUnsupportedPtxVersion,
           "torch_ext has only PTX for this GPU, which its NVIDIA driver is too old to compile: "
           "update the driver, or rebuild with the GPU's architecture in TORCH_CUDA_ARCH_LIST");
  TE_CHECK(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status));
}

inline cudaStream_t stream() { return static_cast<cudaStream_t>(runtime::current_stream()); }

inline int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

inline int processors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// Whether the device has tensor cores for TF32 and both half types, as from sm_80 on.
inline bool has_tensor_cores() { return device_attribute(cudaDevAttrComputeCapabilityMajor) >= 8; }

inline int64_t shared_limit() {
  return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kReservedShared;
}

template <class Kernel>
constexpr int kResidentBlocks = 1;

// __grid_constant__ lets a kernel index its arguments without a private copy of them, and asking
// for only one resident block stops the compiler from spilling registers to fit more.
template <class Kernel>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Kernel>)
    run(const __grid_constant__ Kernel kernel) {
  kernel();
}

template <class Kernel>
void allow_shared(int64_t shared) {
  constexpr int64_t kSharedWithoutAsking = 48 << 10;
  if (kReservedShared + shared <= kSharedWithoutAsking) return;
  // Always the maximum, so that concurrent callers cannot lower it for each other.
  check(cudaFuncSetAttribute(run<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kReservedShared + shared_limit()));
}

inline cudaLaunchConfig_t launch_config(dim3 grid, int64_t shared,
                                        cudaLaunchAttribute* attribute = nullptr) {
  return {grid, dim3(kThreads), size_t(kReservedShared + shared), stream(), attribute, !!attribute};
}

template <class Kernel>
void launch(int64_t blocks_x, int blocks_y, int64_t shared, const Kernel& kernel,
            cudaLaunchAttribute* attribute = nullptr) {
  if (blocks_x == 0) return;
  TE_CHECK(blocks_x <= INT32_MAX, "a CUDA launch holds fewer than 2**31 blocks, got ", blocks_x);
  const cudaLaunchConfig_t config = launch_config(dim3(blocks_x, blocks_y), shared, attribute);
  allow_shared<Kernel>(shared);
  check(cudaLaunchKernelEx(&config, run<Kernel>, kernel));
}

// For blocks that wait for each other: they all run at once, or this returns false. That can happen
// within the device's occupancy, when the process has only a share of it, as under MPS.
template <class Kernel>
bool launch_together(int blocks_x, int blocks_y, int64_t shared, Kernel kernel) {
  void* arguments[] = {&kernel};
  allow_shared<Kernel>(shared);
  const cudaError_t status =
      cudaLaunchCooperativeKernel(run<Kernel>, dim3(blocks_x, blocks_y), dim3(kThreads), arguments,
                                  kReservedShared + shared, stream());
  if (status != cudaErrorCooperativeLaunchTooLarge) return check(status), true;
  cudaGetLastError();  // forgets it
  return false;
}

constexpr int kMaxCluster = 16;

inline cudaLaunchAttribute clusters_of(unsigned blocks) {
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {blocks, 1, 1};
  return attribute;
}

// What a device can run of a kernel at once, with all of a block's shared memory.
struct Occupancy {
  // Of the kernel's code. One built for an older GPU runs without the newer instructions.
  int architecture;
  int64_t shared;
  int blocks, cooperating_blocks;
  int clusters[kMaxCluster + 1];  // by their blocks
};

template <class Kernel>
Occupancy query_occupancy() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, run<Kernel>));
  Occupancy own{attributes.ptxVersion, shared_limit()};
  allow_shared<Kernel>(own.shared);
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&own.blocks, run<Kernel>, kThreads,
                                                      kReservedShared + own.shared));
  own.blocks *= processors();
  own.cooperating_blocks = device_attribute(cudaDevAttrCooperativeLaunch) ? own.blocks : 0;
  if (own.architecture < 90 || !device_attribute(cudaDevAttrClusterLaunch)) return own;
  check(cudaFuncSetAttribute(run<Kernel>, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  for (int blocks = 2; blocks <= kMaxCluster; ++blocks) {
    cudaLaunchAttribute attribute = clusters_of(blocks);
    const cudaLaunchConfig_t config = launch_config(dim3(blocks), own.shared, &attribute);
    int count;  // a size that the device lacks is an error
    if (cudaOccupancyMaxActiveClusters(&count, run<Kernel>, &config) != cudaSuccess) break;
    own.clusters[blocks] = count;
  }
  cudaGetLastError();
  return own;
}

template <class Kernel>
const Occupancy& occupancy() {
  static std::mutex mutex;
  static std::map<int, Occupancy> by_device;
  const std::lock_guard lock(mutex);
  const int device = current_device();
  if (!by_device.count(device)) by_device[device] = query_occupancy<Kernel>();
  return by_device[device];
}

template <class Body>
struct EachCell {
  int64_t rows, columns;
  Body body;

  TE_DEVICE void operator()() const {
    const int64_t stride = int64_t(gridDim.x) * kThreads;
    for (int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x; i < rows * columns;
         i += stride) {
      body(i / columns, i % columns);
    }
  }
};

// Calls body(row, column) on a whole matrix. Neighbouring threads get neighbouring columns.
template <class Body>
void each_cell(int64_t rows, int64_t columns, const Body& body) {
  constexpr int kBlocksPerProcessor = 32;
  launch(lesser(ceil_div(rows * columns, kThreads), kBlocksPerProcessor * processors()), 1, 0,
         EachCell<Body>{rows, columns, body});
}

template <class T>
void zero(T* data, int64_t count) {
  if (count > 0) check(cudaMemsetAsync(data, 0, count * sizeof(T), stream()));
}

// Waits for the stream, so no call that a CUDA graph may capture comes here.
template <class T>
T read_back(const T* value) {
  T result;
  check(cudaMemcpyAsync(&result, value, sizeof(T), cudaMemcpyDeviceToHost, stream()));
  check(cudaStreamSynchronize(stream()));
  return result;
}

}  // namespace torch_ext::cuda
