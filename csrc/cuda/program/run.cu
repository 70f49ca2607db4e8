// A call of a step program: its memory, the tasks of each phase, and the windows.
#include "cuda/program/heavy.h"
#include "cuda/program/stages.h"
#include "cuda/sums.h"

namespace torch_ext {
namespace cuda::interpreter {
namespace {

using program::Access;
using program::Phase;

Access whole(int buffer, int64_t offset = 0) { return {buffer, offset, {0, 0, 1}}; }

template <class T>
SequenceTensor tensor_of(const Steps<T>& steps) {
  char* data = reinterpret_cast<char*>(const_cast<std::remove_const_t<T>*>(steps.data));
  return {data, steps.sequence_stride, steps.step_stride};
}

template <class T>
void copy_or_zero(T* to, const T* from, int64_t count) {
  if (!from || count == 0) return zero(to, count);
  check(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDeviceToDevice, stream()));
}

template <class T>
class ProgramRun {
 public:
  explicit ProgramRun(const program::Call<T>& call)
      : call_(call),
        batch_(call.batch),
        steps_(longest_length(batch_)),
        sequences_{batch_, call.reverse, call.backward(), call.reset, call.seed, loop_format()},
        shapes_(batch_.size, sequences_.operand),
        plan_(choose_plan()),
        memory_(plan_, extent(), kFormatOf<T>),
        heavy_(batch_, memory_, call.precision),
        stages_(sequences_, shapes_, memory_,
                [this](const Task& task) { return heavy_.stage(task); }) {}

  void run() {
    check_lengths(batch_);
    prepare_results();
    place_buffers();
    run_uniform(tasks_of(program::kOnce));
    if (steps_ > 0) run_windows();
    if (call_.backward()) finish_gradients();
  }

 private:
  Format loop_format() const {
    const bool half = is_half(call_.precision.operand) && interprets_on_tensor_cores();
    return half ? call_.precision.operand : kFormatOf<T>;
  }

  // Of what lives for a window. The parts' own memory may take as much again.
  static int64_t window_elements() {
    return 4 * int64_t(device_attribute(cudaDevAttrL2CacheSize)) / sizeof(T);
  }

  // The record has no rows for padding then, so it is read and written like the call's tensors.
  bool copies_record() const { return !batch_.dense(); }

  int64_t steps_in_a_window(const program::Plan& plan) const {
    const int64_t width =
        plan.width_of(Area::kSpan) + copies_record() * plan.width_of(Area::kRecord);
    return window_elements() / greater(1, width * batch_.size);
  }

  // Whatever leaves the loop gets the whole device, but has to be held for a window.
  const program::Plan& choose_plan() const {
    constexpr int64_t kFewestSteps = 4;
    const program::Plan& hoisted = call_.plan(true);
    return steps_in_a_window(hoisted) >= kFewestSteps ? hoisted : call_.plan(false);
  }

  Extent extent() const {
    const int64_t most = std::clamp<int64_t>(steps_in_a_window(plan_), 1, INT32_MAX);
    const int64_t window = greater(1, ceil_div(steps_, greater(1, ceil_div(steps_, most))));
    const int64_t part_width =
        light_sums_width() + plan_.width_of(Area::kConstantGradient) + plan_.width_of(Area::kBlock);
    const int64_t parts = window_elements() / greater(1, part_width * batch_.size);
    return {batch_.size, window, greater(1, lesser(lesser(parts, window), shapes_.most_parts()))};
  }

  int64_t light_sums_width() const {
    int64_t width = 0;
    for (const program::Reduction& total : plan_.reductions) {
      if (!total.heavy) width += plan_.buffers[total.sums].width;
    }
    TE_CHECK(width <= INT32_MAX, "on CUDA, the gradients of what a step uses outside products may ",
             "have at most 2**31 - 1 elements in all, got ", width);
    return width;
  }

  void prepare_results() const {
    const program::Graph& graph = call_.graph();
    for (size_t slot = 0; batch_.may_have_padding() && slot < call_.results.size(); ++slot) {
      const int64_t width = (call_.backward() ? graph.inputs : graph.outputs)[slot].width;
      if (T* result = call_.results[slot].data) zero(result, batch_.rows * width);
    }
    for (size_t slot = 0; slot < graph.states.size(); ++slot) {
      const int64_t count = batch_.size * graph.states[slot].width;
      if (T* carry = call_.carried_out[slot]) copy_or_zero(carry, call_.carried_in[slot], count);
      if (call_.backward() && call_.d_restarts[slot]) zero(call_.d_restarts[slot], count);
    }
  }

  void place_buffers() {
    std::vector<T> numbers(call_.graph().numbers.begin(), call_.graph().numbers.end());
    numbers.push_back(0);
    numbers_ = upload(numbers.data(), numbers.size() * sizeof(T));
    const T* first_number = reinterpret_cast<const T*>(numbers_.data());
    zero_ = {memory_.add(Area::kNumbers, 1, Rows::kOne, first_number + numbers.size() - 1)};

    std::vector<std::pair<int, Rows>> own;
    each_buffer([&](int index, Area area, int64_t slot) {
      const auto given = [&](Rows rows, const T* data) { memory_.put(index, rows, data); };
      if (area == Area::kStatic) given(Rows::kOne, call_.statics[slot]);
      if (area == Area::kNumbers) given(Rows::kOne, first_number + slot);
      if (area == Area::kStaticGradient) given(Rows::kOne, call_.d_statics[slot]);
      if (area == Area::kConstant) given(Rows::kBySequence, call_.constants[slot]);
      if (area == Area::kCarry) given(Rows::kBySequence, call_.carried_out[slot]);
      if (area == Area::kRecord && !copies_record()) given(Rows::kInRecord, recorded(index));
      if (area == Area::kUniform) own.emplace_back(index, Rows::kOne);
      if (area == Area::kConstantGradient) own.emplace_back(index, Rows::kByPart);
      if (area == Area::kStep) own.emplace_back(index, Rows::kBySequence);
      if (area == Area::kSpan || (area == Area::kRecord && copies_record())) {
        own.emplace_back(index, Rows::kInWindow);
      }
    });
    memory_.make_room(own);
    each_buffer([&](int index, Area area, int64_t) {
      if (area != Area::kConstantGradient) return;
      zero(at(whole(index)), memory_.count(Rows::kByPart) * memory_[index].width);
    });
    place_sums();
  }

  // The light totals' partial sums are the columns of one matrix. A heavy one has only its result.
  void place_sums() {
    const int64_t width = light_sums_width(), count = memory_.count(Rows::kByPart) * width;
    T* next = light_sums_ = reinterpret_cast<T*>(memory_.allocate(count));
    zero(light_sums_, count);
    for (const program::Reduction& total : plan_.reductions) {
      const int64_t own_width = plan_.buffers[total.sums].width;
      if (total.heavy) {
        memory_.put(total.sums, Rows::kOne, at(total.result));
        if (steps_ == 0) zero(at(total.result), own_width);
      } else {
        memory_.put(total.sums, Rows::kByPart, std::exchange(next, next + own_width), width);
      }
    }
  }

  template <class Body>
  void each_buffer(const Body& body) const {
    for (size_t index = 0; index < plan_.buffers.size(); ++index) {
      body(index, plan_.buffers[index].area, plan_.buffers[index].slot);
    }
  }

  T* at(const Access& access) const { return reinterpret_cast<T*>(memory_.address(access)); }
  T* recorded(int buffer) const { return call_.record + record_offsets_[buffer]; }

  Task task_of(const program::Instruction& code) const {
    Task task{code};
    if (code.op == Op::kInput || code.op == Op::kDOutput) {
      task.op = Op::kInput;
      task.tensor = tensor_of((code.op == Op::kInput ? call_.inputs : call_.d_outputs)[code.slot]);
    } else if (code.op == Op::kOutput || code.op == Op::kDInput) {
      task.op = Op::kOutput;
      task.tensor = tensor_of(call_.results[code.slot]);
    } else if (code.op == Op::kTotal) {
      task = map_task(Op::kAdd, code.loops, code.result, code.operands[0], code.result);
    }
    return task;
  }

  Tasks tasks_of(Phase phase) {
    const bool backward = call_.backward();
    Tasks tasks;
    if (phase == program::kBefore && backward) add_record_copies(tasks);
    if (phase == program::kLoop && !backward) add_restarts(tasks);
    for (const program::Segment& segment : plan_.segments[phase]) {
      for (int i = segment.begin; i < segment.end; ++i) tasks.push_back(task_of(plan_.code[i]));
    }
    if (phase == program::kLoop && backward) add_restarts(tasks);
    if (phase == program::kAfter && !backward) add_record_copies(tasks);
    return tasks;
  }

  void add_record_copies(Tasks& tasks) const {
    each_buffer([&](int index, Area area, int64_t) {
      if (area != Area::kRecord || !copies_record()) return;
      const program::Loops loops{1, 1, memory_[index].width};
      tasks.push_back(call_.backward() ? map_task(Op::kInput, loops, whole(index), {})
                                       : map_task(Op::kOutput, loops, {}, whole(index)));
      tasks.back().tensor = tensor_of(as_steps(batch_, recorded(index), loops.inner));
    });
  }

  // Where a sequence is cut before a step, sets its state, or hands on the state's gradient.
  void add_restarts(Tasks& tasks) {
    each_buffer([&](int index, Area area, int64_t slot) {
      if (area != Area::kCarry || !call_.reset.data) return;
      const program::Loops loops{1, 1, memory_[index].width};
      const auto add = [&](Task task) {
        task.only_at_cuts = true;
        tasks.push_back(task);
      };
      const T* tensor = call_.backward() ? call_.d_restarts[slot] : call_.restarts[slot];
      const Access own =
          tensor ? whole(memory_.add(Area::kConstant, loops.inner, Rows::kBySequence, tensor))
                 : zero_;
      if (call_.backward() && tensor) add(map_task(Op::kAdd, loops, own, own, whole(index)));
      add(map_task(Op::kCopy, loops, whole(index), call_.backward() ? zero_ : own));
    });
  }

  void run_uniform(const Tasks& tasks) {
    if (tasks.empty()) return;
    const RoutineShape shape = Shapes(1, kFormatOf<T>).one_step(tasks);
    Sequences one{Batch{1, 1, 1}};
    one.operand = kFormatOf<T>;
    Routine(tasks, shape, one, memory_)({0, 1}, 0);
  }

  void run_windows() {
    std::vector<Stage> stages = stages_.outside_loop(tasks_of(program::kBefore));
    stages.push_back(stages_.loop(tasks_of(program::kLoop)));
    for (Stage& stage : stages_.outside_loop(tasks_of(program::kAfter)))
      stages.push_back(std::move(stage));
    const int64_t size = memory_.extent.window_steps, count = ceil_div(steps_, size);
    for (int64_t turn = 0; turn < count; ++turn) {
      const int64_t begin = (call_.backward() ? count - 1 - turn : turn) * size;
      for (const Stage& stage : stages) stage({begin, lesser(steps_, begin + size)}, begin);
    }
  }

  void finish_gradients() {
    each_buffer([&](int index, Area area, int64_t slot) {
      if (area != Area::kConstantGradient) return;
      const int64_t count = batch_.size * memory_[index].width;
      column_sums<T>({at(whole(index)), count}, memory_.extent.parts, count,
                     call_.d_constants[slot]);
    });
    const int64_t width = light_sums_width();
    const int totals = memory_.add(Area::kUniform, width, Rows::kOne, memory_.allocate(width));
    column_sums<T>({light_sums_, width}, memory_.count(Rows::kByPart), width, at(whole(totals)));
    Tasks tasks;
    int64_t offset = 0;
    for (const program::Reduction& total : plan_.reductions) {
      if (total.heavy) continue;
      const program::Loops loops{1, 1, plan_.buffers[total.sums].width};
      tasks.push_back(map_task(Op::kCopy, loops, total.result, whole(totals, offset)));
      offset += loops.inner;
    }
    for (const Task& task : tasks_of(program::kFinally)) tasks.push_back(task);
    run_uniform(tasks);
  }

  const program::Call<T>& call_;
  const Batch& batch_;
  const int64_t steps_;
  const Sequences sequences_;
  const Shapes shapes_;
  const program::Plan& plan_;
  const std::vector<int64_t> record_offsets_ = program::record_offsets(plan_, batch_.rows);
  Memory memory_;
  HeavyStages<T> heavy_;
  Stages stages_;
  runtime::Buffer<uint4> numbers_{0};
  Access zero_;
  T* light_sums_ = nullptr;
};

}  // namespace
}  // namespace cuda::interpreter

// A GEMM sums in another order than the time loop does.
bool backend::forms_sums_alike() { return false; }

template <class T>
void backend::run_program(const program::Call<T>& call) {
  cuda::interpreter::ProgramRun<T>(call).run();
}

template void backend::run_program(const program::Call<float>&);
template void backend::run_program(const program::Call<double>&);

}  // namespace torch_ext
