// Long sums, in a fixed order and in stages, which keeps their rounding error small.
#pragma once

#include "core/summands.h"
#include "cpu/jobs.h"
#include "cpu/scratch.h"

namespace torch_ext::cpu {

template <class T>
T sum_contiguous(const T* values, int64_t count) {
  constexpr int64_t kChains = 4, kRound = kChains * kLanes<T>, kLeaf = 32 * kRound;
  if (count > kLeaf) {
    const int64_t half = round_up(count / 2, kRound);
    return sum_contiguous(values, half) + sum_contiguous(values + half, count - half);
  }
  Vec<T> sums[kChains] = {};
  int64_t i = 0;
  for (; i + kRound <= count; i += kRound) {
    TE_UNROLL for (int chain = 0; chain < kChains; ++chain) {
      sums[chain] += load(values + i + chain * kLanes<T>);
    }
  }
  each_vector<T>({i, count}, [&](auto at) TE_LAMBDA { sums[0] += at.load(values); });
  return sum_lanes<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// sums[columns] = the sums over `rows`, which must not be empty.
template <class T>
void column_sums(const Summands<T> terms, Range rows, Range columns, T* sums) {
  constexpr int64_t kWidth = 1024, kAtOnce = 8, kLeaf = 32 * kAtOnce;
  if (columns.size() > kWidth) {
    for (int64_t first = columns.begin; first < columns.end; first += kWidth) {
      column_sums(terms, rows, {first, lesser(first + kWidth, columns.end)}, sums);
    }
  } else if (rows.size() > kLeaf) {
    const int64_t middle = rows.begin + rows.size() / 2;
    alignas(64) T rest[kWidth];
    Summands<T> shifted = terms;
    shifted.values += columns.begin;
    if (shifted.factors) shifted.factors += columns.begin;
    sums += columns.begin;
    column_sums(shifted, {rows.begin, middle}, {0, columns.size()}, sums);
    column_sums(shifted, {middle, rows.end}, {0, columns.size()}, rest);
    each_vector<T>({0, columns.size()},
                   [&](auto at) TE_LAMBDA { at.store(sums, at.load(sums) + at.load(rest)); });
  } else {
    const auto add_rows = [&](int64_t first, int64_t count) TE_LAMBDA {
      each_vector<T>(columns, [&](auto at) TE_LAMBDA {
        Vec<T> sum{};
        _Pragma("GCC unroll 8") for (int64_t i = 0; i < count; ++i) {
          const Vec<T> value = at.load(terms.values + (first + i) * terms.stride);
          sum += terms.factors ? value * at.load(terms.factors + (first + i) * terms.factor_stride)
                               : value;
        }
        at.store(sums, first == rows.begin ? sum : at.load(sums) + sum);
      });
    };
    int64_t first = rows.begin;
    for (; first + kAtOnce <= rows.end; first += kAtOnce) add_rows(first, kAtOnce);
    if (first < rows.end) add_rows(first, rows.end - first);
  }
}

// Sums `width` numbers over [0, count): add(range, sums) adds one range's terms to zeroed sums.
template <class T, class Add>
void share_sum(Crew crew, int64_t count, int64_t width, T* total, bool accumulate, const Add& add) {
  const int64_t parts = greater(1, lesser(crew.size, count)), stride = round_up(width, 32);
  const Scratch<T> others((parts - 1) * stride);
  crew.share(parts, 1, [=](Range own) {
    T* sums = own.begin == 0 ? total : others.data() + (own.begin - 1) * stride;
    if (own.begin > 0 || !accumulate) zero(sums, {0, width});
    if (count > 0) add(split(count, own.begin, parts), sums);
  });
  crew.jobs.afterwards([=] {
    for (int64_t part = 1; part < parts; ++part) {
      const T* sums = others.data() + (part - 1) * stride;
      each_vector<T>({0, width}, [&](auto at) { at.store(total, at.load(total) + at.load(sums)); });
    }
  });
}

template <class T, class Add>
void parallel_sum(int64_t count, int threads, int64_t width, T* total, bool accumulate,
                  const Add& add) {
  Jobs jobs(lesser(threads, count));
  share_sum(jobs, count, width, total, accumulate, add);
  jobs.run();
}

template <class T>
void parallel_column_sums(const Summands<T>& terms, int64_t rows, int64_t width, T* sums) {
  const int threads = threads_for(double(rows) * width * sizeof(T), kByteGrain);
  if (rows > 0 && rows < 16 * threads) {
    return parallel(threads, [&](int64_t part) {
      column_sums(terms, {0, rows}, split(width, part, threads, kLanes<T>), sums);
    });
  }
  parallel_sum<T>(rows, threads, width, sums, false, [&](Range range, T* own) {
    if (terms.stride == 1 && !terms.factors) {
      *own = sum_contiguous(terms.values + range.begin, range.size());
    } else {
      column_sums(terms, range, {0, width}, own);
    }
  });
}

}  // namespace torch_ext::cpu
