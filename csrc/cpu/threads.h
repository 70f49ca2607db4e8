// Running work on PyTorch's threads.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "core/runtime.h"
#include "cpu/simd.h"

namespace torch_ext::cpu {

// Vanishing gradients end as denormals, which many processors handle a hundred times slower.
class FlushDenormals {
 public:
  FlushDenormals() : before_(mode()) { set_mode(before_ | kFlushBits); }
  ~FlushDenormals() { set_mode(before_); }

 private:
#if defined(__SSE2__)
  static constexpr std::uint64_t kFlushBits = 0x8040;
  static std::uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(std::uint64_t bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlushBits = 1 << 24;
  static std::uint64_t mode() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr std::uint64_t kFlushBits = 0;
  static std::uint64_t mode() { return 0; }
  static void set_mode(std::uint64_t) {}
#endif
  std::uint64_t before_;
};

// How many threads are worth waking for `work`, when each should get at least `grain` of it.
inline int threads_for(double work, double grain) {
  if (work < 2 * grain) return 1;
  const int available = runtime::thread_count();
  return work < grain * available ? int(work / grain) : available;
}

constexpr double kMultiplyAddGrain = 1 << 18;  // each is a few microseconds of work
constexpr double kByteGrain = 1 << 17;

template <class Body>
void parallel(int64_t tasks, const Body& body) {
  const auto run = [](const void* context, int64_t task) {
    const FlushDenormals flush;
    (*static_cast<const Body*>(context))(task);
  };
  if (tasks == 1) {
    run(&body, 0);
  } else if (tasks > 1) {
#if defined(__SANITIZE_THREAD__)
    // The sanitizer cannot see OpenMP's barriers, and would report all that they order.
    std::vector<std::thread> threads;
    for (int64_t task = 0; task < tasks; ++task) threads.emplace_back(run, &body, task);
    for (std::thread& thread : threads) thread.join();
#else
    runtime::run_tasks(tasks, run, &body);
#endif
  }
}

// Calls body(range) on up to `threads` pieces of [0, count).
template <class Body>
void parallel_ranges(int64_t count, int threads, const Body& body) {
  const int64_t parts = lesser(threads, count);
  parallel(parts, [&](int64_t part) { body(split(count, part, parts)); });
}

// Threads that advance through phases together, each phase having one share per member.
//
// A barrier would deadlock whenever the thread pool runs its tasks one after another. Here shares
// are claimed instead: a member takes its own, then any that lies unclaimed, and only ever waits
// for work that a running thread holds. Results do not depend on who ran a share.
class Team {
 public:
  explicit Team(int members) : members_(members), shares_(members > 1 ? members : 0) {}

  // For new members, once the earlier ones have all returned.
  void rewind() {
    for (Share& share : shares_) share.claimed = share.finished = 0;
  }

  class Member {
   public:
    Member(Team& team, int index) : team_(team), index_(index) {}

    // Returns once body(share) has finished for every share. The body must not throw.
    template <class Body>
    void phase(const Body& body) {
      if (team_.members_ == 1) return body(0);
      try_share(index_, body);
      for (int offset = 0; offset < team_.members_; ++offset) {
        const int index = (index_ + offset) % team_.members_;
        const Share& share = team_.shares_[index];
        for (int spins = 0; share.finished.load(std::memory_order_acquire) <= phase_; ++spins) {
          if (spins >= patience_ && try_share(index, body)) {
            patience_ = 0;
          } else if (spins >= kSpinsBeforeYield) {
            std::this_thread::yield();
          } else {
            pause();
          }
        }
      }
      // After covering for an absent member, give it a chance to rejoin now and then.
      if (++phase_ % kRejoinPeriod == 0) patience_ = kPatience;
    }

   private:
    static constexpr int kPatience = 200, kSpinsBeforeYield = 2000, kRejoinPeriod = 8;

    static void pause() {
#if defined(__SSE2__)
      _mm_pause();
#endif
    }

    template <class Body>
    bool try_share(int index, const Body& body) {
      Share& share = team_.shares_[index];
      int64_t expected = phase_;
      if (share.claimed.load(std::memory_order_relaxed) != expected ||
          !share.claimed.compare_exchange_strong(expected, phase_ + 1)) {
        return false;
      }
      body(index);
      share.finished.store(phase_ + 1, std::memory_order_release);
      return true;
    }

    Team& team_;
    int index_;
    int patience_ = kPatience;
    int64_t phase_ = 0;
  };

 private:
  // Counts of phases, on cache lines of their own.
  struct Share {
    alignas(128) std::atomic<int64_t> claimed{0};
    alignas(128) std::atomic<int64_t> finished{0};
  };

  int members_;
  std::vector<Share> shares_;
};

}  // namespace torch_ext::cpu
