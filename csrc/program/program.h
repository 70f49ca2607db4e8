// A checked step program with its plans, and one call of it as the ops hand it to a backend.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "core/batch.h"
#include "core/precision.h"
#include "program/plan.h"

namespace torch_ext::backend {

// Whether a product gives the same bits in the time loop and outside it.
bool forms_sums_alike();

}  // namespace torch_ext::backend

namespace torch_ext::program {

// What forward saves: a header that is the backend's own, then a matrix for each recorded node.
// The states are always there. The sums of products are too while they are small, since they spare
// backward a quarter of its products but take most of the memory.
struct RecordSize {
  static constexpr int64_t kAlignment = 16, kSumsAtMost = 1 << 23;

  int64_t fixed, states, sums;
  bool has_jumps;  // whether a sum's last bit can decide a sample, a spike or the like

  bool keeps_sums(int64_t rows) const { return sums == 0 || rows <= kSumsAtMost / sums; }
  int64_t elements(int64_t rows) const {
    return fixed + rows * states + (keeps_sums(rows) ? rows * sums : 0);
  }
};

class Program {
 public:
  // The latest programs are kept, so that a call pays only for comparing the text.
  static std::shared_ptr<const Program> of(const std::string& text);

  explicit Program(const std::string& text);

  const Graph graph;
  const RecordSize record;

  const Plan& plan(PlanOptions options) const;

 private:
  mutable std::mutex mutex_;
  mutable std::optional<Plan> plans_[3][2][2];
};

// Where each of a plan's record buffers starts, by buffer.
std::vector<int64_t> record_offsets(const Plan& plan, int64_t rows);

// Each vector has an entry for each of the graph's ports of that kind. Tensors with a row for each
// sequence are contiguous. A null gradient or restart stands for zeros, and a null result for one
// that the graph does not have.
template <class T>
struct Call {
  const Program* program;
  Pass pass;
  Batch batch;
  bool reverse;
  Precision precision;
  Steps<const bool> reset;
  const int64_t* seed;  // on the call's device; null if the step has no noise
  std::vector<Steps<const T>> inputs;
  std::vector<const T*> constants, statics, restarts;
  T* record;

  // With a packed precision, each product's matrix as in core/packed.h, by node.
  std::vector<const void*> matrices;

  // The initial and final states, or in backward the gradients of the final and the initial ones.
  std::vector<const T*> carried_in;
  std::vector<T*> carried_out;

  // The outputs, or in backward the inputs' gradients.
  std::vector<Steps<T>> results;

  std::vector<Steps<const T>> d_outputs;
  std::vector<T*> d_constants, d_statics, d_restarts;

  const Graph& graph() const { return program->graph; }
  bool backward() const { return pass == Pass::kBackward; }
  // Backward must take the way that forward took at every jump.
  RecordSize record_size() const {
    const RecordSize& size = program->record;
    if (!size.has_jumps || backend::forms_sums_alike()) return size;
    return {size.fixed, size.states + size.sums, 0, true};
  }
  const Plan& plan(bool hoists) const {
    const bool keeps_sums = pass != Pass::kInference && record_size().keeps_sums(batch.rows);
    return program->plan({pass, keeps_sums, hoists});
  }
};

}  // namespace torch_ext::program

namespace torch_ext::backend {

// Writes every element of every result, padding included.
template <class T>
void run_program(const program::Call<T>& call);

// For a stream, on the CPU. Each call of the result runs `call` as it is then, and updates the
// states where they lie. Only the steps, the lengths, the seed, the inputs and the results may
// vary.
std::function<void()> prepare_program(const program::Call<float>& call);

}  // namespace torch_ext::backend
