// What all threads of a step program's call share: the values that are the same for every row, and
// the products' matrices, packed.
#pragma once

#include <algorithm>

#include "cpu/gemm.h"
#include "cpu/program/kernels.h"
#include "cpu/scratch.h"
#include "cpu/threads.h"
#include "program/program.h"

namespace torch_ext::cpu {

// Memory for some of a plan's buffers. rows(buffer) says how many rows each gets, or zero.
template <class T>
class Room {
 public:
  template <class RowCount>
  Room(const program::Plan& plan, std::vector<Rows<T>>& places, const RowCount& rows) {
    const auto size = [&](const program::Buffer& buffer) {
      return round_up(rows(buffer) * buffer.width, kLine<T>);
    };
    for (const program::Buffer& buffer : plan.buffers) size_ += size(buffer);
    memory_ = Scratch<T>(size_);
    T* next = memory_.data();
    for (size_t index = 0; index < places.size(); ++index) {
      if (rows(plan.buffers[index]) == 0) continue;
      places[index].data = next;
      next += size(plan.buffers[index]);
    }
  }

  void clear() const { zero(memory_.data(), {0, size_}); }

 private:
  int64_t size_ = 0;
  Scratch<T> memory_;
};

template <class T>
Rows<T> place_of(const std::vector<Rows<T>>& places, const program::Access& access) {
  Rows<T> rows = access.buffer < 0 ? Rows<T>{} : places[access.buffer];
  rows.data += access.offset;
  return rows;
}

template <class T>
Bound<T> bound_to(const std::vector<Rows<T>>& places, const program::Instruction& instruction) {
  Bound<T> bound;
  bound.instruction = &instruction;
  bound.result = place_of(places, instruction.result);
  for (int k = 0; k < 3; ++k) bound.operands[k] = place_of(places, instruction.operands[k]);
  choose_kernel(bound);
  return bound;
}

template <class T>
class UniformValues {
  using Area = program::Area;

 public:
  UniformValues(const program::Call<T>& call, const program::Plan& plan)
      : plan(plan),
        places(plan.buffers.size()),
        numbers_(call.graph().numbers.begin(), call.graph().numbers.end()),
        room_(plan, places,
              [](const program::Buffer& buffer) { return buffer.area == Area::kUniform; }) {
    for (size_t index = 0; index < places.size(); ++index) {
      const auto [area, slot, width] = plan.buffers[index];
      T*& data = places[index].data;
      if (area == Area::kStatic) data = const_cast<T*>(call.statics[slot]);
      if (area == Area::kNumbers) data = numbers_.data() + slot;
      if (area == Area::kStaticGradient) data = call.d_statics[slot];
    }
    run(program::kOnce);
    matrices.resize(plan.code.size());
    call.precision.packed ? take_matrices(call) : pack_matrices(call);
  }

  const program::Plan& plan;
  std::vector<Rows<T>> places;       // by buffer; those of other areas are left empty
  std::vector<Operand<T>> matrices;  // by instruction

  void run(program::Phase phase) const {
    const FlushDenormals flush;
    for (const program::Segment& segment : plan.segments[phase]) {
      for (int index = segment.begin; index < segment.end; ++index) {
        const Bound<T> bound = bound_to(places, plan.code[index]);
        bound.run(bound, {{}, 1});
      }
    }
  }

 private:
  void take_matrices(const program::Call<T>& call) {
    for (size_t index = 0; index < plan.code.size(); ++index) {
      const program::Instruction& code = plan.code[index];
      if (code.op != program::Op::kProduct) continue;
      matrices[index] = {call.precision, call.matrices[code.node], 0, Columns(code.loops.inner),
                         code.loops.depth};
    }
  }

  // A matrix that several products use, as in a step's inner loop, is packed once.
  void pack_matrices(const program::Call<T>& call) {
    std::vector<int> to_pack;
    int64_t size = 0;
    for (size_t index = 0; index < plan.code.size(); ++index) {
      const program::Instruction& code = plan.code[index];
      if (code.op != program::Op::kProduct) continue;
      const auto is_twin = [&](const program::Instruction& other) {
        return other.op == code.op && same_matrix(other, code);
      };
      const size_t first =
          std::find_if(plan.code.begin(), plan.code.end(), is_twin) - plan.code.begin();
      if (first < index) {
        matrices[index] = matrices[first];
        continue;
      }
      Operand<T>& operand = matrices[index] = unpacked(code, call.precision);
      const int64_t uses = std::count_if(plan.code.begin(), plan.code.end(), is_twin);
      if (!is_worth_packing(code, uses * call.batch.rows * code.loops.outer, operand)) continue;
      if (operand.scattered)
        operand = {operand_format<T>(call.precision), Columns(code.loops.inner), code.loops.depth};
      operand.give_room(packed_.emplace_back(operand.packed_size()).data());
      size += operand.packed_size();
      to_pack.push_back(index);
    }
    const int threads = threads_for(size * sizeof(T), kByteGrain);
    parallel(to_pack.empty() ? 0 : threads, [&](int64_t part) {
      for (const int index : to_pack) {
        const program::Access& access = plan.code[index].operands[1];
        const Operand<T>& operand = matrices[index];
        const Range strips = split(operand.count(), part, threads);
        const T* matrix = place_of(places, access).data;
        if (access.strides[2] == 1) {
          operand.pack_rows(strips, [&](int64_t d) { return matrix + d * access.strides[1]; });
        } else {
          operand.pack(strips);
        }
      }
    });
  }

  // The matrix where it lies, or a copy if the tiles can read it in neither direction.
  Operand<T> unpacked(const program::Instruction& code, Precision precision) {
    const T* matrix = place_of(places, code.operands[1]).data;
    const int64_t depth = code.loops.depth, columns = code.loops.inner;
    const int64_t along = code.operands[1].strides[1], across = code.operands[1].strides[2];
    if (across == 1 && columns % kLanes<T> == 0 && along >= columns) {
      return Operand<T>::rows_in_place(matrix, depth, along, {0, columns});
    }
    if (across == 1) return {operand_format<T>(precision), Columns(columns), depth};
    if (along == 1 && across > 0) return {precision, matrix, 0, Columns(columns), depth, across};
    T* copy = packed_.emplace_back(columns * depth).data();
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t d = 0; d < depth; ++d)
        copy[column * depth + d] = matrix[column * across + d * along];
    }
    return {precision, copy, 0, Columns(columns), depth};
  }

  static bool is_worth_packing(const program::Instruction& code, int64_t rows,
                               const Operand<T>& operand) {
    const bool is_readable = operand.scattered || code.operands[1].strides[2] != 1;
    return !is_readable || rows >= kRowsWorthPacking;
  }

  static bool same_matrix(const program::Instruction& a, const program::Instruction& b) {
    const auto key = [](const program::Instruction& code) {
      const program::Access& at = code.operands[1];
      return std::tie(at.buffer, at.offset, at.strides[1], at.strides[2], code.loops.depth,
                      code.loops.inner);
    };
    return key(a) == key(b);
  }

  std::vector<T> numbers_;
  Room<T> room_;
  std::vector<Scratch<T>> packed_;
};

}  // namespace torch_ext::cpu
