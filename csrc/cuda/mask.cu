// A scan of the mask gives each padded row its jagged row; a second kernel moves the data.
#include "core/mask.h"

#include "cuda/block.h"
#include "cuda/rows.h"
#include "cuda/sums.h"
#include "cuda/words.h"

namespace torch_ext::cuda {
namespace {

constexpr int64_t kUnselected = -1;

// A block per sequence.
runtime::Buffer<int64_t> jagged_rows(const Masking& call) {
  const runtime::Buffer<int64_t> table(call.jagged.size * call.steps);
  int64_t* rows = table.data();
  launch(call.jagged.size, 1, 0, [=] __device__() {
    const int64_t b = blockIdx.x, length = safe_length(call.jagged, b);
    int64_t count = 0;
    for (int64_t first = 0; first < call.steps; first += kThreads) {
      const int64_t t = first + threadIdx.x, cell = b * call.steps + t;
      const bool set = t < call.steps && call.mask[cell];
      const int64_t rank = running_sum(set, count);
      if (t < call.steps) {
        rows[cell] = set && rank < length ? call.jagged.offsets[b] + rank : kUnselected;
      }
    }
    assert((threadIdx.x > 0 || call.matches(b, count)) &&
           "each row of the mask must select its sequence's rows");
  });
  return table;
}

template <class Word>
void pack(const Masking& call, const int64_t* rows, const Steps<const char>& padded, char* values) {
  const int64_t words = call.row_bytes / sizeof(Word);
  Word* to = reinterpret_cast<Word*>(values);
  launch(call.jagged.size + 1, 1, 0, [=] __device__() {
    const int64_t b = blockIdx.x;
    if (b > 0 && !call.jagged.valid(b - 1)) return;
    const Range gap = call.gap_before(b);
    const int64_t end = lesser(greater(0, gap.end), call.jagged.rows) * words;
    for (int64_t i = gap.begin * words + threadIdx.x; i < end; i += kThreads) to[i] = Word{};
  });
  each_cell(call.jagged.size * call.steps, words, [=] __device__(int64_t cell, int64_t word) {
    if (rows[cell] == kUnselected) return;
    const char* from = padded.data + cell / call.steps * padded.sequence_stride +
                       cell % call.steps * padded.step_stride;
    to[rows[cell] * words + word] = reinterpret_cast<const Word*>(from)[word];
  });
}

template <class Word>
void unpack(const Masking& call, const int64_t* rows, const Word* values, const Word* padding,
            int64_t element_bytes, Word* padded) {
  const int64_t words = call.row_bytes / sizeof(Word), period = element_bytes / sizeof(Word);
  each_cell(call.jagged.size * call.steps, words, [=] __device__(int64_t cell, int64_t word) {
    Word value{};
    if (rows[cell] != kUnselected) {
      value = values[rows[cell] * words + word];
    } else if (padding) {
      value = padding[word % period];
    }
    padded[cell * words + word] = value;
  });
}

}  // namespace
}  // namespace torch_ext::cuda

namespace torch_ext::backend {

MaskCounts mask_offsets(const unsigned char* mask, int64_t batch, int64_t steps, int64_t* offsets) {
  const auto is_set = [=] __device__(int64_t t, int64_t b) { return mask[b * steps + t] != 0; };
  cuda::column_sums(steps, batch, 1, is_set, offsets + 1);
  const runtime::Buffer<MaskCounts> buffer(1);
  MaskCounts* counts = buffer.data();
  cuda::launch(1, 1, 0, [=] __device__() {
    int64_t total = 0, shortest = batch ? steps : 0, longest = 0;
    for (int64_t first = 0; first < batch; first += cuda::kThreads) {
      const int64_t b = first + threadIdx.x, count = b < batch ? offsets[b + 1] : 0;
      const int64_t before = cuda::running_sum(count, total);
      if (b >= batch) continue;
      offsets[b + 1] = before + count;
      shortest = lesser(shortest, count);
      longest = greater(longest, count);
    }
    shortest = -cuda::reduce(-shortest, cuda::kThreads, cuda::Greater{});
    longest = cuda::reduce(longest, cuda::kThreads, cuda::Greater{});
    if (threadIdx.x > 0) return;
    offsets[0] = 0;
    *counts = {total, shortest, longest};
  });
  return cuda::read_back(counts);
}

void mask_pack(const Masking& call, const Steps<const char>& padded, char* values) {
  const runtime::Buffer<int64_t> rows = cuda::jagged_rows(call);
  cuda::with_word([&](auto word) { cuda::pack<decltype(word)>(call, rows.data(), padded, values); },
                  call.row_bytes, padded.data, padded.sequence_stride, padded.step_stride, values);
}

void mask_unpack(const Masking& call, const char* values, const char* padding,
                 int64_t element_bytes, char* padded) {
  const runtime::Buffer<int64_t> rows = cuda::jagged_rows(call);
  cuda::with_word(
      [&](auto word) {
        using Word = decltype(word);
        cuda::unpack(call, rows.data(), reinterpret_cast<const Word*>(values),
                     reinterpret_cast<const Word*>(padding), element_bytes,
                     reinterpret_cast<Word*>(padded));
      },
      call.row_bytes, values, padded, padding, padding ? element_bytes : 0);
}

}  // namespace torch_ext::backend
