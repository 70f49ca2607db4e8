// CUDA's runtime for the host's stand-in for a GPU: its limits, and the checks of a launch.
#include "device.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/runtime.h"
#include "ops/device.h"

namespace cuda_host {

Settings settings;
Counts counts;

namespace {

constexpr size_t kSharedDefault = 48 << 10, kArgumentLimit = 4096;
constexpr unsigned kWarp = 32, kThreadLimit = 1024, kGridYLimit = 65535;

std::recursive_mutex device;
std::map<const void*, size_t> shared_allowed;

cudaStream_t const kCurrentStream = reinterpret_cast<cudaStream_t>(&device);

cudaError_t check_stream(cudaStream_t stream) {
  return stream == kCurrentStream ? cudaSuccess : "not the current stream";
}

}  // namespace

cudaError_t allow_shared(const void* kernel, size_t bytes) {
  if (bytes > size_t(settings.shared_per_block)) return "more shared memory than the device has";
  const std::lock_guard lock(device);
  shared_allowed[kernel] = bytes;
  return cudaSuccess;
}

int architecture() { return 10 * settings.major; }

// A cluster lies within one partition of the processors.
int clusters(const cudaLaunchConfig_t& config) {
  const int partition = std::min(settings.processors, 16);
  return settings.processors / partition * (partition / config.attrs->val.clusterDim.x);
}

// As for a kernel that takes all the registers it may.
int blocks_per_processor(const void* kernel, size_t shared) {
  const std::lock_guard lock(device);
  const size_t allowed = std::max(kSharedDefault, shared_allowed[kernel]);
  return shared <= std::min<size_t>(allowed, settings.shared_per_block);
}

cudaError_t launch(const cudaLaunchConfig_t& config, bool cooperative, const void* kernel,
                   size_t argument_bytes, const std::function<void()>& body) {
  const std::lock_guard lock(device);
  const dim3 grid = config.gridDim;
  const unsigned threads = config.blockDim.x;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > kGridYLimit || grid.z != 1) {
    return "invalid grid";
  }
  if (threads == 0 || threads > kThreadLimit || threads % kWarp) return "invalid block";
  if (!blocks_per_processor(kernel, config.dynamicSmemBytes)) return "too much shared memory";
  if (argument_bytes > kArgumentLimit) return "kernel arguments too large";
  if (cooperative && (settings.shares_device || grid.x * grid.y > unsigned(settings.processors))) {
    return cudaErrorCooperativeLaunchTooLarge;
  }
  const bool clustered = config.numAttrs > 0;
  if (clustered &&
      (settings.major < 9 || config.attrs->val.clusterDim.x != grid.x || !clusters(config))) {
    return "invalid cluster";
  }
  if (const cudaError_t error = check_stream(config.stream)) return error;
  ++counts.launches;
  counts.cooperative_launches += cooperative;
  counts.cluster_launches += clustered;
  // Any other launch is promised nothing about which blocks run together.
  const unsigned at_once = cooperative ? grid.x * grid.y : clustered ? grid.x : 2;
  return run_grid(grid, threads, config.dynamicSmemBytes, at_once, clustered, body);
}

}  // namespace cuda_host

// Other limits make another device, since the kernels keep what they have asked about each.
cudaError_t cudaGetDevice(int* device) {
  const cuda_host::Settings& own = cuda_host::settings;
  *device = own.shared_per_block << 10 | own.processors << 4 | own.major;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const cuda_host::Settings& own = cuda_host::settings;
  const int values[] = {own.processors, own.shared_per_block, own.major, own.cache_bytes, 1,
                        own.major >= 9};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  std::memset(data, value, bytes);
  return cuda_host::check_stream(stream);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  std::memcpy(to, from, bytes);
  return cuda_host::check_stream(stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++cuda_host::counts.synchronisations;
  return cuda_host::check_stream(stream);
}

// For host.py.
#pragma GCC visibility push(default)
extern "C" cuda_host::Settings* cuda_host_settings() { return &cuda_host::settings; }
extern "C" cuda_host::Counts* cuda_host_counts() { return &cuda_host::counts; }
#pragma GCC visibility pop

void* torch_ext::runtime::current_stream() { return cuda_host::kCurrentStream; }

bool torch_ext::device::on_host(const torch::stable::Tensor&) {
  return cuda_host::settings.host_sees_lengths;
}

void torch_ext::device::addmm(AtenTensorHandle out, AtenTensorHandle a, AtenTensorHandle b,
                              double beta) {
  int64_t rows;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_size(a, 0, &rows));
  cuda_host::counts.gemm_rows += rows;
  TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_addmm_out(out, out, a, b, beta, 1));
}
