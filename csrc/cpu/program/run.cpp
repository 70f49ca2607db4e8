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
      double(uniform.plan.width_of(program::Area::kSums)) * slices.size() * sizeof(T);
  const int threads = threads_for(bytes, kByteGrain);
  parallel(threads, [&](int64_t part) {
    for (size_t index = 0; index < totals.size(); ++index) {
      T* result = place_of(uniform.places, totals[index].result).data;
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

}  // namespace
}  // namespace cpu

template <class T>
void backend::run_program(const program::Call<T>& call) {
  using namespace cpu;
  const Schedule schedule(call.batch);
  const program::Plan& plan = call.plan(is_worth_hoisting(call.graph(), call.batch.size));
  const ProgramDivision division = divide_program(plan, schedule, operand_format<T>(call.precision),
                                                  call.backward() ? recorded_slices(call) : 0);
  if (call.pass == program::Pass::kForward) call.record[0] = division.slices;
  clear_results(call, schedule.live_rows());

  const UniformValues<T> uniform(call, plan);
  const std::vector<int64_t> bounds = schedule.slice_bounds(division.slices);
  std::deque<ProgramSlice<T>> slices;
  for (int64_t index = 0, row = 0; index < division.slices; row += slices[index++].rows()) {
    slices.emplace_back(call, schedule, uniform, division, Range{bounds[index], bounds[index + 1]},
                        row);
  }
  parallel(division.slices * division.members,
           [&](int64_t task) { slices[task / division.members].run(task % division.members); });
  for (const ProgramSlice<T>& slice : slices) {
    TE_CHECK(slice.failure() < 0, program::kFailures[slice.failure()]);
  }
  if (!call.backward()) return;
  add_up_totals(uniform, slices);
  uniform.run(program::kFinally);
}

template void backend::run_program(const program::Call<float>&);
template void backend::run_program(const program::Call<double>&);

}  // namespace torch_ext
