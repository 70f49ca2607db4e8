// The cells' equations on SIMD vectors, over rows that the products have just left in cache.
#define TE_FLATTENS

#include "cells/all.h"
#include "cells/plain.h"
#include "cells/step.h"
#include "cpu/cell_steps.h"
#include "cpu/flags.h"
#include "cpu/simd_math.h"

namespace torch_ext::cpu {
namespace {

// The `at` and the Lanes of cells/record.h. Here the stored type is the arithmetic's.
template <class T, bool kWhole>
struct UnitVector : At<T, kWhole> {
  TE_INLINE Vec<T> load_stored(const void* row, int offset) const {
    return this->load(static_cast<const T*>(row) + offset);
  }
  TE_INLINE void store_stored(void* row, Vec<T> x) const { this->store(static_cast<T*>(row), x); }
  TE_INLINE Vec<T> load_flags(const void* row, int bit) const {
    return cpu::load_flags<T, kWhole>(*this, row, bit);
  }
};

template <class T>
struct Lanes {
  template <class Body>
  static TE_INLINE void each(Range units, const Body& body) {
    if constexpr (sizeof(T) == 4) {
      each_vector<T>(units, [&](auto at) TE_LAMBDA { body(unit_vector(at)); });
    } else {  // float64's speed is not worth compiling each body twice
      for (int64_t index = units.begin; index < units.end; index += kLanes<T>) {
        body(UnitVector<T, false>{{index, int(lesser(kLanes<T>, units.end - index))}});
      }
    }
  }

  template <class Body>
  TE_INLINE void each(int width, const Body& body) const {
    each({0, width}, body);
  }

  template <class Term>
  TE_INLINE T sum(int width, const Term& term) const {
    Vec<T> total{};
    each(width, [&](auto at) TE_LAMBDA { total += at.masked(term(at)); });
    return sum_lanes<T>(total);
  }

  template <class Body>
  TE_INLINE void once(const Body& body) const {
    body();
  }

 private:
  template <bool kWhole>
  static TE_INLINE UnitVector<T, kWhole> unit_vector(At<T, kWhole> at) {
    return {at};
  }
};

// A pass covers all the rows before the next begins, so that their chains of instructions overlap.
template <class T, class Row>
struct Units : RowGroup<Row> {
  template <class Body>
  TE_INLINE void each(int width, const Body& body) const {
    const Range units = this->share.template units<T>(width);
    const auto each_of_rows = [&](int64_t begin, int64_t end, auto at) TE_LAMBDA {
      // Neither loop is empty, so what they read of the plan is read before them.
      const Row* next = this->rows;
      do {
        const Row row = *next;
        at.index = begin;
        do {
          body(RecordUnit<T, Row, decltype(at)>{this->plan, this->weights, row, at, width});
        } while ((at.index += kLanes<T>) < end);
      } while (++next != this->rows + this->count);
    };
    const int rest = units.size() % kLanes<T>;
    const int64_t cut = units.end - rest;
    if constexpr (sizeof(T) == 4) {
      if (units.begin < cut) each_of_rows(units.begin, cut, UnitVector<T, true>{});
      if (rest) each_of_rows(cut, cut, UnitVector<T, false>{{0, rest}});
    } else {
      for (int i = 0; i < this->count; ++i) {
        Lanes<T>::each(units, [&](auto at) TE_LAMBDA {
          body(RecordUnit<T, Row, decltype(at)>{this->plan, this->weights, this->rows[i], at,
                                                width});
        });
      }
    }
  }

  template <class Body>
  TE_INLINE void each_row(const Body& body) const {
    for (int i = 0; i < this->count; ++i) {
      body(RecordUnits<T, Row, Lanes<T>>{this->plan, this->weights, this->rows[i], {}});
    }
  }
};

template <class Cell, class Row, bool kPlain, class T = typename Cell::Scalar>
__attribute__((flatten)) void run_cell(const void* cells, int direction, int stage,
                                       const RowGroup<Row>& rows) {
  // Stores cannot alias a copy, so its fields may stay in registers.
  Cell cell = static_cast<const Cell*>(cells)[direction];
  if constexpr (kPlain) cell.make_plain();
  const Units<T, Row> units{rows};
  if constexpr (std::is_same_v<Row, ForwardRow<T>>) {
    step_forward(cell, stage, units);
  } else {
    step_backward(cell, stage, units);
  }
}

// Without calls to the rare activations, the loops keep their constants in registers.
template <class Row, class Cell, class T>
CellSteps<Row> cell_steps(const Recurrence<T>& call, const Cell* cells) {
  if constexpr (sizeof(T) == 4) {
    if (are_plain(cells, call.directions)) return {cells, run_cell<Cell, Row, true>};
  }
  return {cells, run_cell<Cell, Row, false>};
}

}  // namespace
}  // namespace torch_ext::cpu

namespace torch_ext::backend {

bool reads_half_types() { return false; }

template <class Cell, class T>
void recurrent_forward(const Recurrence<T>& call, const Cell* cells, const RecurrentForward& io) {
  cpu::forward_loop<T>(call, cpu::cell_steps<ForwardRow<T>>(call, cells), io);
}

template <class Cell, class T>
void recurrent_backward(const Recurrence<T>& call, const Cell* cells,
                        const RecurrentBackward<T>& io) {
  cpu::backward_loop<T>(call, cpu::cell_steps<BackwardRow<T>>(call, cells), io);
}

TE_FOR_EACH_CELL(TE_INSTANTIATE_FORWARD)
TE_FOR_EACH_CELL(TE_INSTANTIATE_BACKWARD)

}  // namespace torch_ext::backend
