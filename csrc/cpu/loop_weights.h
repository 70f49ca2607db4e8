// A direction's matrices, as the operands of its time loop. Slices of the batch may share them.
#pragma once

#include "cpu/cell_steps.h"
#include "cpu/gemm.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"

namespace torch_ext::cpu {

// Forward projects the inputs of about this many rows at once.
constexpr int64_t kChunkRows = 64;

// Each member of a team has its own units of each product.
template <class T>
class LoopWeights {
 public:
  const Operand<T>& operand(int member, int product) const {
    return operands_[member * products_ + product];
  }
  int64_t packed_bytes() const { return packed_size_ * sizeof(T); }

 protected:
  explicit LoopWeights(int products) : products_(products) {}

  // Gives room to the operands of the products in packs_.
  void give_room() {
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (contains(packs_, i % products_)) packed_size_ += operands_[i].packed_size();
    }
    memory_ = Scratch<T>(packed_size_);
    T* memory = memory_.data();
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (!contains(packs_, i % products_)) continue;
      operands_[i].give_room(std::exchange(memory, memory + operands_[i].packed_size()));
    }
  }

  int products_;
  std::vector<Operand<T>> operands_;
  unsigned packs_ = 0;  // a bit for each product that is packed whole, before the loop
  int64_t packed_size_ = 0;
  Scratch<T> memory_;
};

// The stages, then the input products.
template <class T>
class ForwardWeights : public LoopWeights<T> {
 public:
  ForwardWeights(const Recurrence<T>& call, const Schedule& schedule, int direction,
                 Division division)
      : LoopWeights<T>(call.plan.stages.size + call.plan.inputs.size) {
    const Plan& plan = call.plan;
    this->operands_.reserve(division.members * this->products_);
    for (int member = 0; member < division.members; ++member) {
      for (int i = 0; i < this->products_; ++i) {
        const Product& product =
            i < plan.stages.size ? plan.stages[i] : plan.inputs[i - plan.stages.size];
        const Range units = Share{member, division.members}.units<T>(product.block);
        this->operands_.emplace_back(call.precision, call.weights[direction][product.weight],
                                     product.first_row,
                                     Columns(product.blocks, product.block, units), product.depth);
      }
      if (call.precision.packed) join_inputs(plan);
    }
    const int64_t rows = ceil_div(schedule.sequences(), division.slices);
    if (call.precision.packed || schedule.steps() * rows < kRowsWorthPacking) return;
    choose_packing(call, schedule.steps(), rows, division.members);
    this->give_room();
  }

  void pack(int member, int slice, int slices) const {
    for (int i = 0; i < this->products_; ++i) {
      const Operand<T>& operand = this->operand(member, i);
      if (contains(this->packs_, i)) operand.pack(split(operand.count(), slice, slices));
    }
  }

 private:
  // As one product, parts of one weight share the rounding of their rows.
  void join_inputs(const Plan& plan) {
    Operand<T>* const inputs = &this->operands_.end()[-plan.inputs.size];
    for (int i = 1; i < plan.inputs.size; ++i) {
      if (plan.inputs[i].weight != plan.inputs[0].weight) continue;
      inputs[0].join(inputs[i], plan.inputs[i].target - plan.inputs[0].target);
    }
  }

  // A matrix is packed whole if a slice uses it again, and it fits the scratch that is kept between
  // calls or is used often enough to repay fresh pages. Otherwise its products pack a panel at a
  // time.
  void choose_packing(const Recurrence<T>& call, int64_t steps, int64_t rows, int members) {
    constexpr int64_t kUsesWorthFreshPages = 48;
    const int64_t room = kKeptScratchBytes * 3 / 4 / sizeof(T) / call.directions;
    const int64_t chunks = ceil_div(steps, greater(1, kChunkRows / rows));
    int64_t total = 0;
    for (int i = 0; i < this->products_; ++i) {
      const int64_t uses = ceil_div(rows, kRowBlock) * (i < call.plan.stages.size ? steps : chunks);
      int64_t size = 0;
      for (int member = 0; member < members; ++member)
        size += this->operand(member, i).packed_size();
      if (uses == 1 || (total + size > room && uses < kUsesWorthFreshPages)) continue;
      this->packs_ |= 1 << i;
      total += size;
    }
  }
};

// The stages, transposed.
template <class T>
class BackwardWeights : public LoopWeights<T> {
 public:
  BackwardWeights(const Recurrence<T>& call, const Schedule& schedule, int direction,
                  Division division)
      : LoopWeights<T>(call.plan.stages.size), call_(call), direction_(direction) {
    constexpr int64_t kStepsInPlace = 2;  // more repay the packing
    const bool is_short =
        schedule.steps() <= kStepsInPlace && schedule.sequences() <= kRowsInPlace * division.slices;
    for (int member = 0; member < division.members; ++member) {
      for (int i = 0; i < this->products_; ++i) {
        const Product& product = call.plan.stages[i];
        const Range units = Share{member, division.members}.units<T>(product.depth);
        if (is_short && Operand<T>::can_stay_in_place(call.precision, product.depth)) {
          this->operands_.push_back(Operand<T>::rows_in_place(
              call.matrix(direction, product), product.width(), product.depth, units));
        } else {
          this->operands_.emplace_back(operand_format<T>(call.precision),
                                       Columns(1, product.depth, units), product.width());
          this->packs_ |= 1 << i;
        }
      }
    }
    this->give_room();
  }

  void pack(int member, int slice, int slices) const {
    for (int i = 0; i < this->products_; ++i) {
      if (!contains(this->packs_, i)) continue;
      const Product& product = call_.plan.stages[i];
      const Operand<T>& operand = this->operand(member, i);
      operand.pack_matrix(split(operand.count(), slice, slices), call_.precision.matrices(),
                          call_.matrix(direction_, product), product.depth);
    }
  }

 private:
  const Recurrence<T>& call_;
  int direction_;
};

}  // namespace torch_ext::cpu
