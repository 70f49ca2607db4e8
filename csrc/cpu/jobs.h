// Pieces of work that need no order, gathered so that they cost one parallel region together.
#pragma once

#include <algorithm>
#include <functional>

#include "cpu/threads.h"

namespace torch_ext::cpu {

// A job goes to the thread that is likely to have its data in cache. Threads that run out of their
// own take the others', so a job's result must not depend on who runs it.
class Jobs {
 public:
  explicit Jobs(int threads) : queues_(threads > 1 ? threads : 0) {}

  int threads() const { return greater(1, queues_.size()); }

  // With one thread, both of these run the job at once.
  template <class Job>
  void add(int thread, const Job& job) {
    if (queues_.empty()) return parallel(1, [&](int64_t) { job(); });
    queues_[thread % queues_.size()].jobs.emplace_back(job);
  }

  template <class Job>
  void afterwards(const Job& job) {
    if (queues_.empty()) return add(0, job);
    last_.emplace_back(job);
  }

  void run() {
    const auto is_idle = [](const Queue& queue) { return queue.jobs.empty(); };
    if (std::all_of(queues_.begin(), queues_.end(), is_idle)) queues_.clear();
    parallel(queues_.size(), [&](int64_t thread) {
      for (size_t i = 0; i < queues_.size(); ++i) {
        Queue& queue = queues_[(thread + i) % queues_.size()];
        for (size_t job; (job = queue.taken++) < queue.jobs.size();) queue.jobs[job]();
      }
    });
    const FlushDenormals flush;
    for (const auto& job : last_) job();
  }

 private:
  struct Queue {
    std::vector<std::function<void()>> jobs;
    std::atomic<size_t> taken{0};
  };

  std::vector<Queue> queues_;
  std::vector<std::function<void()>> last_;
};

// The threads among which one piece of work is cut.
struct Crew {
  Jobs& jobs;
  int first, size;

  Crew(Jobs& jobs, int index = 0, int crews = 1)
      : jobs(jobs), first(index * jobs.threads() / crews), size(ceil_div(jobs.threads(), crews)) {}

  // Adds job(range) for each member's piece of [0, count).
  template <class Job>
  void share(int64_t count, int64_t grain, const Job& job) const {
    for (int member = 0; member < size; ++member) {
      const Range range = split(count, member, size, grain);
      if (range.size() > 0) jobs.add(first + member, [=] { job(range); });
    }
  }
};

}  // namespace torch_ext::cpu
