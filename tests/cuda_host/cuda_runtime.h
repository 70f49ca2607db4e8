// Stands in for CUDA's header, so that the sources in csrc/cuda compile for the host. scheduler.cpp
// runs each CUDA thread as a fiber, with real barriers, shuffles and shared memory.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using cudaStream_t = struct Stream*;
using cudaError_t = const char*;  // the message
constexpr cudaError_t cudaSuccess = nullptr;
inline const cudaError_t cudaErrorNoKernelImageForDevice = "no kernel image";
inline const cudaError_t cudaErrorUnsupportedPtxVersion = "unsupported PTX";
inline const cudaError_t cudaErrorCooperativeLaunchTooLarge = "too many blocks";

enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrL2CacheSize,
  cudaDevAttrCooperativeLaunch,
  cudaDevAttrClusterLaunch
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributeNonPortableClusterSizeAllowed
};
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace cuda_host {

struct Indices {
  dim3 thread, block;
};
const Indices& indices();

void barrier(int line);
std::uint64_t exchange(std::uint64_t bits, unsigned lane);
void trip(const char* condition);
cudaError_t allow_shared(const void* kernel, size_t bytes);
int architecture();
int clusters(const cudaLaunchConfig_t& config);
int blocks_per_processor(const void* kernel, size_t shared);
cudaError_t launch(const cudaLaunchConfig_t& config, bool cooperative, const void* kernel,
                   size_t argument_bytes, const std::function<void()>& body);

template <class T>
T from_lane(T value, unsigned lane) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = exchange(bits, lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace cuda_host

#define threadIdx cuda_host::indices().thread
#define blockIdx cuda_host::indices().block
extern dim3 gridDim;  // no macro, since it also names a field above
#define __syncthreads() cuda_host::barrier(__LINE__)

// The kernel goes on after a failed assert, as its other threads would on a device.
#undef assert
#define assert(condition) ((condition) ? void() : cuda_host::trip(#condition))

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return cuda_host::from_lane(value, threadIdx.x % 32 ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return cuda_host::from_lane(value, lane < distance ? lane : lane - distance);
}

inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);

template <class Argument>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Argument), cudaFuncAttribute attribute, int bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  return cuda_host::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Argument>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)(Argument)) {
  attributes->ptxVersion = cuda_host::architecture();
  return cudaSuccess;
}

template <class Argument>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, void (*kernel)(Argument),
                                                          int, size_t shared) {
  *blocks = cuda_host::blocks_per_processor(reinterpret_cast<const void*>(kernel), shared);
  return cudaSuccess;
}

template <class Argument>
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, void (*)(Argument),
                                           const cudaLaunchConfig_t* config) {
  *clusters = cuda_host::clusters(*config);
  return cudaSuccess;
}

template <class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Argument),
                               const Argument& argument) {
  return cuda_host::launch(*config, false, reinterpret_cast<const void*>(kernel), sizeof argument,
                           [&] { kernel(argument); });
}

template <class Argument>
cudaError_t cudaLaunchCooperativeKernel(void (*kernel)(Argument), dim3 grid, dim3 block,
                                        void** arguments, size_t shared, cudaStream_t stream) {
  return cuda_host::launch({grid, block, shared, stream}, true,
                           reinterpret_cast<const void*>(kernel), sizeof(Argument),
                           [&] { kernel(*static_cast<Argument*>(*arguments)); });
}
