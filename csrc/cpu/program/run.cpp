#include <deque>

#include "cpu/padding.h"
#include "cpu/program/slice.h"

namespace torch_ext {
namespace cpu {
namespace {

template <class T>
void add_up_totals(const UniformValues<T>& uniform, const std::deque<ProgramSlice<T>>& slices) {
  const std::vector<program::Reduction>& totals = uniform.plan.reductions;
  std::vector<std::vector<const T*>> sums(totals.size());
  for (size_t index = 0; index < totals.size(); ++index) {
    for (const ProgramSlice<T>& slice : slices) slice.list_sums(totals[index], sums[index]);
  }
  const double bytes =
      double(uniform.plan.width_of(program::Area::kSums)) * (slices.size() - 1) * 3 * sizeof(T);
  const int threads = threads_for(bytes, kByteGrain);
  parallel(threads, [&](int64_t part) {
    for (size_t index = 0; index < totals.size(); ++index) {
      T* result = place_of(uniform.places, totals[index].result).data;
      if (sums[index].size() == 1 && sums[index][0] == result) continue;
      const int64_t width = uniform.plan.buffers[totals[index].sums].width;
      each_vector<T>(split(width, part, threads, kLine<T>), [&](auto at) TE_LAMBDA {
        Vec<T> sum{};
        for (const T* own : sums[index]) sum += at.load(own);
        at.store(result, sum);
      });
    }
  });
}

// A slice's rows lie together in the record, so backward must cut the batch as forward did.
template <class T>
int recorded_slices(const program::Call<T>& call) {
  const T slices = call.record[0];
  TE_CHECK(slices >= 1 && slices <= greater(1, call.batch.size),
           "saved must be as forward returns it");
  return int(slices);
}

template <class T>
void clear_results(const program::Call<T>& call, int64_t live_rows) {
  const program::Graph& graph = call.graph();
  for (size_t slot = 0; slot < call.results.size(); ++slot) {
    const int64_t width = (call.backward() ? graph.inputs : graph.outputs)[slot].width;
    clear_padding(call.batch, live_rows, call.results[slot], width);
  }
  for (size_t slot = 0; slot < call.d_restarts.size(); ++slot) {
    if (T* sums = call.d_restarts[slot])
      zero(sums, {0, call.batch.size * graph.states[slot].width});
  }
}

// A call, divided among threads and with its instructions bound.
template <class T>
class BoundCall {
 public:
  // If the states are updated `in_place`, a sequence without steps needs no work.
  BoundCall(const program::Call<T>& call, const UniformValues<T>& uniform, bool in_place)
      : call_(call),
        schedule_(call.batch),
        division_(divide_program(uniform.plan, schedule_, operand_format<T>(call.precision),
                                 call.backward() ? recorded_slices(call) : 0)) {
    const std::vector<int64_t> bounds = schedule_.slice_bounds(division_.slices);
    int64_t end = schedule_.sequences();
    while (in_place && end > 0 && schedule_.length(end - 1) == 0) --end;
    for (int64_t index = 0, row = 0; index < division_.slices; row += slices[index++].rows()) {
      const Range ranks{lesser(bounds[index], end), lesser(bounds[index + 1], end)};
      slices.emplace_back(call, schedule_, uniform, division_, ranks, row, index == 0);
    }
  }

  std::deque<ProgramSlice<T>> slices;

  void run() {
    if (call_.pass == program::Pass::kForward) call_.record[0] = division_.slices;
    clear_results(call_, schedule_.live_rows());
    for (ProgramSlice<T>& slice : slices) slice.rewind();
    const int members = division_.members;
    parallel(division_.slices * members,
             [&](int64_t task) { slices[task / members].run(task % members); });
    for (const ProgramSlice<T>& slice : slices) {
      TE_CHECK(slice.failure() < 0, program::kFailures[slice.failure()]);
    }
  }

 private:
  const program::Call<T>& call_;
  const Schedule schedule_;
  const ProgramDivision division_;
};

template <class T>
const program::Plan& plan_for(const program::Call<T>& call) {
  return call.plan(is_worth_hoisting(call.graph(), call.batch.size));
}

// Every frame has the same division, so it is bound once. Chunks differ.
class PreparedProgram {
 public:
  explicit PreparedProgram(const program::Call<float>& call)
      : call_(call), uniform_(call, plan_for(call)) {}

  void run() {
    if (call_.batch.steps != 1 || !call_.batch.full()) {
      return BoundCall<float>(call_, uniform_, true).run();
    }
    if (const int threads = runtime::thread_count(); !frame_ || threads != threads_) {
      frame_.emplace(call_, uniform_, true);
      threads_ = threads;
    }
    frame_->run();
  }

 private:
  const program::Call<float>& call_;
  const UniformValues<float> uniform_;
  std::optional<BoundCall<float>> frame_;
  int threads_ = 0;
};

}  // namespace
}  // namespace cpu

bool backend::forms_sums_alike() { return true; }

template <class T>
void backend::run_program(const program::Call<T>& call) {
  using namespace cpu;
  const UniformValues<T> uniform(call, plan_for(call));
  BoundCall<T> bound(call, uniform, false);
  bound.run();
  if (!call.backward()) return;
  add_up_totals(uniform, bound.slices);
  uniform.run(program::kFinally);
}

std::function<void()> backend::prepare_program(const program::Call<float>& call) {
  return [prepared = std::make_shared<cpu::PreparedProgram>(call)] { prepared->run(); };
}

template void backend::run_program(const program::Call<float>&);
template void backend::run_program(const program::Call<double>&);

}  // namespace torch_ext
