#include "core/mask.h"

#include "cpu/bytes.h"
#include "cpu/threads.h"

namespace torch_ext::cpu {
namespace {

int64_t count_set(const unsigned char* mask, int64_t size) {
  constexpr int64_t kBlock = 64;  // a fixed trip count, which compilers vectorise
  int64_t count = 0, i = 0;
  for (; i + kBlock <= size; i += kBlock) {
    unsigned char block = 0;
    for (int64_t j = 0; j < kBlock; ++j) block += mask[i + j] != 0;
    count += block;
  }
  for (; i < size; ++i) count += mask[i] != 0;
  return count;
}

void check_counts(const Masking& call) {
  for (int64_t b = 0; b < call.jagged.size; ++b) {
    TE_CHECK(call.jagged.valid(b), "the offsets and length of sequence ", b,
             " must lie within the ", call.jagged.rows, " rows, got offsets ",
             call.jagged.offsets[b], " and ", call.jagged.offsets[b + 1]);
    const int64_t count = count_set(call.mask + b * call.steps, call.steps);
    TE_CHECK(call.matches(b, count), "mask[", b, "] must select the sequence's ",
             call.jagged.length(b), " rows, got ", count);
  }
}

// Calls body(b, steps, set, jagged row) in parallel on runs of equal mask entries.
template <class Body>
void each_run(const Masking& call, const Body& body) {
  const int64_t cells = call.jagged.size * call.steps;
  const int threads = threads_for(double(cells) * (call.row_bytes + 8), kByteGrain);
  parallel_ranges(cells, threads, [&](Range range) {
    for (int64_t b = range.begin / call.steps; b * call.steps < range.end; ++b) {
      const unsigned char* mask = call.mask + b * call.steps;
      const int64_t end = lesser(call.steps, range.end - b * call.steps);
      int64_t t = greater(0, range.begin - b * call.steps);
      int64_t row = call.jagged.offsets[b] + count_set(mask, t);
      while (t < end) {
        const int64_t first = t;
        const bool set = mask[t];
        while (t < end && bool(mask[t]) == set) ++t;
        body(b, Range{first, t}, set, row);
        if (set) row += t - first;
      }
    }
  });
}

}  // namespace
}  // namespace torch_ext::cpu

namespace torch_ext::backend {

MaskCounts mask_offsets(const unsigned char* mask, int64_t batch, int64_t steps, int64_t* offsets) {
  MaskCounts counts{0, batch ? steps : 0, 0};
  offsets[0] = 0;
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t count = cpu::count_set(mask + b * steps, steps);
    counts = {counts.total + count, lesser(counts.shortest, count), greater(counts.longest, count)};
    offsets[b + 1] = counts.total;
  }
  return counts;
}

void mask_pack(const Masking& call, const Steps<const char>& padded, char* values) {
  cpu::check_counts(call);
  const int64_t bytes = call.row_bytes;
  if (bytes == 0) return;
  for (int64_t b = 0; b <= call.jagged.size; ++b) {
    const Range gap = call.gap_before(b);
    if (gap.size() > 0) std::memset(values + gap.begin * bytes, 0, gap.size() * bytes);
  }
  cpu::each_run(call, [&](int64_t b, Range steps, bool set, int64_t row) TE_LAMBDA {
    if (!set) return;
    const int64_t together = padded.step_stride == bytes ? steps.size() : 1;
    for (int64_t t = steps.begin; t < steps.end; t += together, row += together) {
      cpu::copy_bytes(values + row * bytes,
                      padded.data + b * padded.sequence_stride + t * padded.step_stride,
                      together * bytes);
    }
  });
}

void mask_unpack(const Masking& call, const char* values, const char* padding,
                 int64_t element_bytes, char* padded) {
  cpu::check_counts(call);
  const int64_t bytes = call.row_bytes, elements = bytes / element_bytes;
  if (bytes == 0) return;
  cpu::each_run(call, [&](int64_t b, Range steps, bool set, int64_t row) TE_LAMBDA {
    char* to = padded + (b * call.steps + steps.begin) * bytes;
    if (set) {
      cpu::copy_bytes(to, values + row * bytes, steps.size() * bytes);
    } else if (padding) {
      cpu::repeat_bytes(to, padding, element_bytes, steps.size() * elements);
    } else {
      std::memset(to, 0, steps.size() * bytes);
    }
  });
}

}  // namespace torch_ext::backend
