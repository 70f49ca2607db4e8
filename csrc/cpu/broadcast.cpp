#include "core/broadcast.h"

#include "cpu/bytes.h"
#include "cpu/sums.h"
#include "cpu/threads.h"

namespace torch_ext::cpu {
namespace {

// The output as runs: each repeats one contiguous unit of the input, chosen by the outer dims.
struct Runs {
  int64_t unit_bytes, repeats = 1, units = 1;
  BroadcastDims outer;  // strides in bytes

  Runs(const BroadcastDims& dims, int64_t element_bytes) : unit_bytes(element_bytes) {
    int dim = 0;
    if (dim < dims.size && dims[dim].stride != 0) unit_bytes *= dims[dim++].size;
    if (dim < dims.size) units = repeats = dims[dim++].size;
    for (; dim < dims.size; ++dim) {
      outer.add({dims[dim].size, dims[dim].stride * element_bytes});
      units *= dims[dim].size;
    }
    if (outer.size == 0) outer.add({1, 0});
  }

  // Calls body(first unit, count, input offset) on the runs, cut to `range`.
  template <class Body>
  TE_INLINE void each(Range range, const Body& body) const {
    const BroadcastDim nearest = outer[0];
    const int64_t length = repeats;
    for (int64_t unit = range.begin; unit < range.end;) {
      int64_t run = unit / length, offset = 0, count = length - unit % length;
      const int64_t end = lesser(range.end, (run / nearest.size + 1) * nearest.size * length);
      for (const BroadcastDim& dim : outer) {
        offset += run % dim.size * dim.stride;
        run /= dim.size;
      }
      for (; unit < end; unit += count, count = length, offset += nearest.stride) {
        count = lesser(count, end - unit);
        body(unit, count, offset);
      }
    }
  }
};

}  // namespace
}  // namespace torch_ext::cpu

namespace torch_ext::backend {

void broadcast(const BroadcastDims& dims, int64_t element_bytes, const char* input, char* output) {
  const cpu::Runs runs(dims, element_bytes);
  const int64_t bytes = runs.unit_bytes;
  const int threads = cpu::threads_for(double(runs.units) * bytes, cpu::kByteGrain);
  if (threads == 1 || runs.units >= 8 * threads) {
    return cpu::parallel_ranges(runs.units, threads, [&](Range range) {
      runs.each(range, [=](int64_t unit, int64_t count, int64_t offset) TE_LAMBDA {
        cpu::repeat_bytes(output + unit * bytes, input + offset, bytes, count);
      });
    });
  }
  // A few large units: each thread takes a part of every one.
  cpu::parallel(threads, [&](int64_t thread) {
    const Range part = split(bytes, thread, threads, 64);
    runs.each({0, runs.units}, [&](int64_t first, int64_t count, int64_t offset) {
      for (int64_t unit = first; unit < first + count; ++unit) {
        cpu::copy_bytes(output + unit * bytes + part.begin, input + offset + part.begin,
                        part.size());
      }
    });
  });
}

template <class T>
void sum_middle(const T* input, int64_t outer, int64_t count, int64_t inner, T* output) {
  const int threads = cpu::threads_for(double(outer) * count * inner * sizeof(T), cpu::kByteGrain);
  if (outer < 4 * threads && outer % threads != 0) {
    for (int64_t i = 0; i < outer; ++i) {
      cpu::parallel_column_sums<T>({input + i * count * inner, inner}, count, inner,
                                   output + i * inner);
    }
    return;
  }
  cpu::parallel_ranges(outer, threads, [&](Range range) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const T* block = input + i * count * inner;
      if (inner == 1) {
        output[i] = cpu::sum_contiguous(block, count);
      } else {
        cpu::column_sums<T>({block, inner}, {0, count}, {0, inner}, output + i * inner);
      }
    }
  });
}

template void sum_middle(const float*, int64_t, int64_t, int64_t, float*);
template void sum_middle(const double*, int64_t, int64_t, int64_t, double*);

}  // namespace torch_ext::backend
