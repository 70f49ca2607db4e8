// Runs a launch on the host. Threads are fibers, which run until they reach a barrier, an operation
// of the whole warp, or a look at a counter. Blocks and warps take turns in a seeded random order.
//
// This file is never instrumented: it tells the sanitizers what a device guarantees, through
// functions that exist only when they are loaded.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <random>
#include <vector>

#include "cuda/instructions.h"
#include "device.h"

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

dim3 gridDim;

namespace cuda_host {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kSharedRoom = 256 << 10, kStackBytes = 256 << 10;
constexpr int kMostCopies = 64;

enum class State { kRunnable, kAtBarrier, kAtShuffle, kAtProduct, kLooking, kDone };

struct Copy {
  void* to;
  uint4 value;
  int size;
  int batch;
};

struct Fiber {
  void* resume[5];
  void* sanitizer = nullptr;
  State state = State::kDone;
  int line = 0;
  unsigned lane = 0;
  std::uint64_t offered = 0, received = 0;
  Fragments* fragments = nullptr;
  Copy copies[kMostCopies];  // a container's calls of the C library would look like races
  int pending_copies = 0, batches = 0;
  unsigned cluster_syncs = 0;
};

// A place where blocks run, one after another.
struct Seat {
  std::deque<Fiber> fibers;
  char* shared = nullptr;
  dim3 block;
  // Addresses for the thread sanitizer's ordering. They alternate, because a thread may reach the
  // next barrier, or its end, before another has left the last.
  char ends[2], barriers[2];
  unsigned blocks = 0, parity = 0;
};

std::deque<Seat> seats;
Fiber scheduler;
Seat* seat;
Fiber* self;
Indices current;
const std::function<void()>* kernel_body;
cudaError_t failure;
char launch_start, launch_end, cluster_events[2];
unsigned block_threads, cluster_arrivals;
std::minstd_rand order;

void release(void* event) { __tsan_release ? __tsan_release(event) : void(); }
void acquire(void* event) { __tsan_acquire ? __tsan_acquire(event) : void(); }

char* pages(size_t bytes) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0));
}

// swapcontext makes a system call each time, and the sanitizers intercept the library's longjmp.
[[noreturn]] __attribute__((noinline)) void jump(Fiber& to) { __builtin_longjmp(to.resume, 1); }

__attribute__((noinline)) void switch_fiber(Fiber& from, Fiber& to) {
  constexpr unsigned kWithoutOrdering = 1;
  if (__builtin_setjmp(from.resume)) return;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.sanitizer, kWithoutOrdering);
  jump(to);
}

void wait(State state) {
  self->state = state;
  switch_fiber(*self, scheduler);
}

// A block follows the last one in its seat, whose shared memory it takes over, and no other.
void fiber_main() {
  for (;;) {
    wait(State::kDone);
    acquire(&launch_start);
    acquire(seat->ends + (seat->blocks + 1) % 2);
    (*kernel_body)();
    release(seat->ends + seat->blocks % 2);
    release(&launch_end);
  }
}

__attribute__((noinline)) void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  // Stacks at like offsets in their pages would all compete for the same cache sets.
  context.uc_stack = {pages(kStackBytes), 0, kStackBytes - seat->fibers.size() % 64 * 832};
  makecontext(&context, fiber_main, 0);
  self = &seat->fibers.emplace_back();
  if (__tsan_create_fiber) self->sanitizer = __tsan_create_fiber(0);
  if (!__builtin_setjmp(scheduler.resume)) setcontext(&context);
}

void start_block(dim3 block, unsigned threads, size_t shared) {
  while (seat->fibers.size() < threads) start_fiber();
  if (!seat->shared) seat->shared = pages(kSharedRoom);
  if (__asan_poison_memory_region) {
    __asan_poison_memory_region(seat->shared, kSharedRoom);
    __asan_unpoison_memory_region(seat->shared, shared);
  }
  volatile std::uint64_t* words = reinterpret_cast<std::uint64_t*>(seat->shared);
  for (size_t i = 0; i < shared / 8; ++i) words[i] = ~std::uint64_t(0);  // NaN
  seat->block = block;
  ++seat->blocks;
  for (unsigned thread = 0; thread < threads; ++thread) {
    Fiber& own = seat->fibers[thread];
    own.state = State::kRunnable;
    own.pending_copies = own.cluster_syncs = 0;
  }
}

// Runs a warp until all its lanes are at a barrier or done, or one waits for another block.
void run_warp(unsigned first) {
  Fiber* lanes[kWarp];
  for (unsigned lane = 0; lane < kWarp; ++lane) lanes[lane] = &seat->fibers[first + lane];
  for (;;) {
    unsigned shuffling = 0, multiplying = 0, looking = 0;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      self = lanes[lane];
      current.thread.x = first + lane;
      if (self->state == State::kRunnable) switch_fiber(scheduler, *self);
      shuffling += self->state == State::kAtShuffle;
      multiplying += self->state == State::kAtProduct;
      looking += self->state == State::kLooking;
    }
    if (shuffling + multiplying == 0 || looking) return;
    if (multiplying == kWarp) {
      Fragments* fragments[kWarp];
      for (unsigned lane = 0; lane < kWarp; ++lane) fragments[lane] = lanes[lane]->fragments;
      multiply_fragments(fragments);
      ++counts.tensor_core_products;
    } else if (shuffling < kWarp) {
      failure = "a shuffle or an mma was not reached by the whole warp";
    }
    for (Fiber* own : lanes) {
      own->received = lanes[own->lane]->offered;
      if (own->state == State::kAtShuffle || own->state == State::kAtProduct) {
        own->state = State::kRunnable;
      }
    }
  }
}

enum class Progress { kPassedBarrier, kWaiting, kDone };

Progress run_to_barrier(unsigned threads) {
  current.block = seat->block;
  const unsigned warps = threads / kWarp, first = order() % warps,
                 stride = order() % 2 ? 1 : warps - 1;
  for (unsigned i = 0; i < warps; ++i) run_warp((first + i * stride) % warps * kWarp);
  const auto begin = seat->fibers.begin(), end = begin + threads;
  const auto wake = [&](State state) {
    unsigned count = 0;
    for (auto own = begin; own != end; ++own) {
      if (own->state != state) continue;
      if (state == State::kAtBarrier && own->line != begin->line)
        failure = "threads met different barriers";
      own->state = State::kRunnable;
      ++count;
    }
    return count;
  };
  if (wake(State::kLooking)) return Progress::kWaiting;
  const unsigned arrived = wake(State::kAtBarrier);
  if (arrived == 0) return Progress::kDone;
  if (arrived < threads) failure = "a barrier was not reached by the whole block";
  seat->parity ^= 1;
  return Progress::kPassedBarrier;
}

}  // namespace

cudaError_t run_grid(dim3 grid, unsigned threads, size_t shared, unsigned at_once, bool clustered,
                     const std::function<void()>& body) {
  constexpr int kLongestTurn = 8;  // in barriers: enough for a block to get steps ahead
  gridDim = grid;
  block_threads = threads;
  kernel_body = &body;
  failure = cudaSuccess;
  order.seed(settings.seed + 1);
  if (__tsan_get_current_fiber) scheduler.sanitizer = __tsan_get_current_fiber();

  const size_t blocks = size_t(grid.x) * grid.y;
  size_t started = 0;
  const auto start_next = [&] {
    const size_t block = settings.seed % 2 ? blocks - ++started : started++;
    start_block(dim3(block % grid.x, block / grid.x), threads, shared);
  };
  std::vector<Seat*> busy;
  const auto fill_seats = [&] {
    cluster_arrivals = 0;
    while (started < blocks && busy.size() < at_once) {
      seat = busy.emplace_back(busy.size() < seats.size() ? &seats[busy.size()]
                                                          : &seats.emplace_back());
      start_next();
    }
  };
  fill_seats();
  release(&launch_start);  // after mapping the seats' memory, which counts as a write
  while (!busy.empty()) {
    const auto chosen = busy.begin() + order() % busy.size();
    seat = *chosen;
    Progress progress = Progress::kPassedBarrier;
    for (int turn = order() % kLongestTurn; turn >= 0 && progress == Progress::kPassedBarrier;
         --turn) {
      progress = run_to_barrier(threads);
    }
    if (progress != Progress::kDone) continue;
    if (started == blocks || clustered) {
      busy.erase(chosen);
      if (busy.empty()) fill_seats();
    } else {
      start_next();
    }
  }
  acquire(&launch_end);
  return failure;
}

const Indices& indices() { return current; }

void barrier(int line) {
  char* event = seat->barriers + seat->parity;
  self->line = line;
  release(event);
  wait(State::kAtBarrier);
  acquire(event);
}

std::uint64_t exchange(std::uint64_t bits, unsigned lane) {
  self->offered = bits;
  self->lane = lane;
  wait(State::kAtShuffle);
  return self->received;
}

void multiply(Fragments& own) {
  self->fragments = &own;
  wait(State::kAtProduct);
}

void trip(const char* condition) {
  (settings.watches_asserts ? counts.failed_assert : failure) = condition;
}

}  // namespace cuda_host

namespace torch_ext::cuda {

char* shared_bytes() { return cuda_host::seat->shared; }

void deliver_later(void* to, uint4 value, int size) {
  cuda_host::Fiber& own = *cuda_host::self;
  if (own.pending_copies == cuda_host::kMostCopies) wait_for_copies(-1);  // they may arrive early
  own.copies[own.pending_copies++] = {to, value, size, own.batches};
}

void commit_copies() { ++cuda_host::self->batches; }

void wait_for_copies(int pending) {
  cuda_host::Fiber& own = *cuda_host::self;
  int left = 0;
  for (int i = 0; i < own.pending_copies; ++i) {
    const cuda_host::Copy copy = own.copies[i];
    if (copy.batch >= own.batches - pending) {
      own.copies[left++] = copy;
    } else if (copy.size == sizeof(uint4)) {
      *static_cast<uint4*>(copy.to) = copy.value;
    } else {
      *static_cast<unsigned*>(copy.to) = copy.value.x;
    }
  }
  own.pending_copies = left;
}

void cluster_sync() {
  using namespace cuda_host;
  char* event = cluster_events + self->cluster_syncs % 2;
  const unsigned all = ++self->cluster_syncs * gridDim.x * block_threads;
  release(event);
  for (++cluster_arrivals; cluster_arrivals < all;) wait(State::kLooking);
  acquire(event);
}

namespace {

struct ByteBarrier {
  int missing;
  bool expects, parity;

  void add(int bytes) {
    cuda_host::release(this);
    missing += bytes;
    if (expects && missing == 0) expects = false, parity = !parity;
  }
};

}  // namespace

void init_byte_barrier(std::uint64_t* barrier) { new (barrier) ByteBarrier{}; }

void expect_bytes(std::uint64_t* barrier, int bytes) {
  auto* own = reinterpret_cast<ByteBarrier*>(barrier);
  assert(!own->expects);
  own->expects = true;
  own->add(bytes);
}

void count_bytes(void* barrier, int bytes) { static_cast<ByteBarrier*>(barrier)->add(-bytes); }

void wait_for_bytes(std::uint64_t* barrier, unsigned parity) {
  if (cuda_host::settings.skips_waits) return;
  for (int looks = 0; reinterpret_cast<volatile ByteBarrier*>(barrier)->parity == parity; ++looks) {
    if (looks == kPatience) return cuda_host::trip("a wait for bytes never ended");
    cuda_host::wait(cuda_host::State::kLooking);
  }
  cuda_host::acquire(barrier);
}

// A cluster has the first seats.
void* in_block(int block, void* address) {
  using namespace cuda_host;
  const auto other = std::find_if(seats.begin(), seats.begin() + gridDim.x,
                                  [&](const Seat& own) { return int(own.block.x) == block; });
  return other->shared + (static_cast<char*>(address) - seat->shared);
}

void release_increment(unsigned* counter) {
  cuda_host::release(counter);
  *counter += !cuda_host::settings.loses_arrivals;
}

unsigned acquire_load(const unsigned* counter) {
  if (cuda_host::settings.skips_waits) return *counter + (1 << 30);
  cuda_host::wait(cuda_host::State::kLooking);
  cuda_host::acquire(const_cast<unsigned*>(counter));
  return *counter;
}

}  // namespace torch_ext::cuda
