// A small CUDA device on the host. Blocks run one after another; a block's threads are fibers that
// run until they reach a barrier or a shuffle. This file is never instrumented: it tells the
// sanitizers what a device guarantees, through functions that exist only when they are loaded.
#include <cuda_runtime.h>
#include <torch/headeronly/util/Half.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "core/runtime.h"
#include "ops/device.h"

extern "C" {
#define OPTIONAL __attribute__((weak, visibility("default")))
OPTIONAL void __asan_poison_memory_region(const volatile void*, size_t);
OPTIONAL void __asan_unpoison_memory_region(const volatile void*, size_t);
OPTIONAL void* __tsan_get_current_fiber();
OPTIONAL void* __tsan_create_fiber(unsigned);
OPTIONAL void __tsan_switch_to_fiber(void*, unsigned);
OPTIONAL void __tsan_acquire(void*);
OPTIONAL void __tsan_release(void*);
}

// An H100's limits, but so few processors that small tests fill them.
constexpr size_t kSharedLimit = 227 << 10, kSharedDefault = 48 << 10, kArgumentLimit = 4096;
constexpr unsigned kProcessors = 6, kWarp = 32, kThreadLimit = 1024, kGridYLimit = 65535;

dim3 gridDim;

namespace torch_ext::cuda {
alignas(16) char shared_bytes[kSharedLimit + 4096];
std::uint16_t float16_bits(float x) { return c10::Half(x).x; }
float float16_value(std::uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }
}  // namespace torch_ext::cuda

namespace cuda_host {
namespace {

enum class State { kRunnable, kAtBarrier, kAtShuffle, kDone };

struct Fiber {
  void* resume[5];
  void* sanitizer = nullptr;
  State state = State::kDone;
  int line = 0;
  unsigned lane = 0;
  std::uint64_t offered = 0, received = 0;
};

std::mutex device;
std::map<const void*, size_t> shared_allowed;
Fiber scheduler, fibers[kThreadLimit];
unsigned started_fibers = 0;
Indices current;
const std::function<void()>* kernel_body;
cudaError_t failure;
int synchronisations = 0;
const char* watched_assert = nullptr;  // when set, a failed assert lands here and is no error
// Addresses for the thread sanitizer's ordering. Barriers alternate, because a thread may reach the
// next one before another has left the last.
char block_start, block_end, barriers[2];
int parity = 0;

cudaStream_t const kCurrentStream = reinterpret_cast<cudaStream_t>(&device);

void release(char& event) { __tsan_release ? __tsan_release(&event) : void(); }
void acquire(char& event) { __tsan_acquire ? __tsan_acquire(&event) : void(); }

// swapcontext makes a system call each time, and the sanitizers intercept the library's longjmp.
[[noreturn]] __attribute__((noinline)) void jump(Fiber& to) { __builtin_longjmp(to.resume, 1); }

__attribute__((noinline)) void switch_fiber(Fiber& from, Fiber& to) {
  constexpr unsigned kWithoutOrdering = 1;
  if (__builtin_setjmp(from.resume)) return;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.sanitizer, kWithoutOrdering);
  jump(to);
}

Fiber& wait(State state) {
  Fiber& self = fibers[current.thread.x];
  self.state = state;
  switch_fiber(self, scheduler);
  return self;
}

void fiber_main() {
  for (;;) {
    wait(State::kDone);
    acquire(block_start);
    (*kernel_body)();
    release(block_end);
  }
}

__attribute__((noinline)) void start_fiber(unsigned thread) {
  constexpr size_t kStackBytes = 256 << 10;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (__tsan_create_fiber) fibers[thread].sanitizer = __tsan_create_fiber(0);
  current.thread.x = thread;
  if (!__builtin_setjmp(scheduler.resume)) setcontext(&context);
}

// Runs a warp until all its lanes are at a barrier or done.
void run_warp(unsigned first) {
  Fiber* const lanes = fibers + first;
  for (;;) {
    unsigned shuffling = 0;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      current.thread.x = first + lane;
      if (lanes[lane].state != State::kDone) switch_fiber(scheduler, lanes[lane]);
      shuffling += lanes[lane].state == State::kAtShuffle;
    }
    if (shuffling == 0) return;
    if (shuffling < kWarp) failure = "a shuffle was not reached by the whole warp";
    for (Fiber* own = lanes; own < lanes + kWarp; ++own) own->received = lanes[own->lane].offered;
  }
}

void run_block(unsigned threads, size_t shared) {
  std::memset(torch_ext::cuda::shared_bytes, 0xff, shared);  // NaN
  release(block_start);
  for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].state = State::kRunnable;
  const auto all = [&](auto test) { return std::all_of(fibers, fibers + threads, test); };
  for (;; parity ^= 1) {
    for (unsigned first = 0; first < threads; first += kWarp) run_warp(first);
    if (all([](const Fiber& own) { return own.state == State::kDone; })) break;
    if (!all([](const Fiber& own) {
          return own.state == State::kAtBarrier && own.line == fibers[0].line;
        })) {
      failure = "a barrier was not reached by the whole block";
    }
  }
  acquire(block_end);
}

cudaError_t check_stream(cudaStream_t stream) {
  return stream == kCurrentStream ? cudaSuccess : "not the current stream";
}

}  // namespace

const Indices& indices() { return current; }

void barrier(int line) {
  char& event = barriers[parity];
  fibers[current.thread.x].line = line;
  release(event);
  wait(State::kAtBarrier);
  acquire(event);
}

std::uint64_t exchange(std::uint64_t bits, unsigned lane) {
  fibers[current.thread.x].offered = bits;
  fibers[current.thread.x].lane = lane;
  return wait(State::kAtShuffle).received;
}

void trip(const char* condition) { (watched_assert ? watched_assert : failure) = condition; }

cudaError_t allow_shared(const void* kernel, size_t bytes) {
  if (bytes > kSharedLimit) return "more shared memory than the device has";
  const std::lock_guard lock(device);
  shared_allowed[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, size_t argument_bytes,
                   const std::function<void()>& body) {
  const std::lock_guard lock(device);
  const dim3 grid = gridDim = config.gridDim;
  const unsigned threads = config.blockDim.x;
  const size_t shared = config.dynamicSmemBytes;
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > kGridYLimit || grid.z != 1) {
    return "invalid grid";
  }
  if (threads == 0 || threads > kThreadLimit || threads % kWarp) return "invalid block";
  if (shared > std::max(kSharedDefault, shared_allowed[kernel])) return "too much shared memory";
  if (argument_bytes > kArgumentLimit) return "kernel arguments too large";
  failure = check_stream(config.stream);
  kernel_body = &body;
  if (__tsan_get_current_fiber) scheduler.sanitizer = __tsan_get_current_fiber();
  while (started_fibers < threads) start_fiber(started_fibers++);
  if (__asan_poison_memory_region) {
    auto& memory = torch_ext::cuda::shared_bytes;
    __asan_poison_memory_region(memory, sizeof memory);
    __asan_unpoison_memory_region(memory, shared);
  }
  for (current.block.y = 0; current.block.y < grid.y; ++current.block.y) {
    for (current.block.x = 0; current.block.x < grid.x; ++current.block.x) {
      run_block(threads, shared);
    }
  }
  return failure;
}

}  // namespace cuda_host

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int values[] = {kProcessors, kSharedLimit, 9, 4096};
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
  ++cuda_host::synchronisations;
  return cuda_host::check_stream(stream);
}

// For test_cuda_kernels.py.
#pragma GCC visibility push(default)
extern "C" int cuda_host_synchronisations() { return cuda_host::synchronisations; }
extern "C" const char* cuda_host_watch_asserts(bool watch) {
  return std::exchange(cuda_host::watched_assert, watch ? "" : nullptr);
}
#pragma GCC visibility pop

void* torch_ext::runtime::current_stream() { return cuda_host::kCurrentStream; }

// As on a GPU, the ops then leave the lengths for the kernels to check.
bool torch_ext::device::on_host(const torch::stable::Tensor&) { return false; }
