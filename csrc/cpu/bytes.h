// Copying and repeating memory of any element type.
#pragma once

#include "cpu/simd.h"

namespace torch_ext::cpu {

template <int kBytes>
TE_INLINE void copy_word(char* to, const char* from) {
  // GCC would cut a memcpy of one AVX2 vector in two.
  if constexpr (kBytes == kVectorBytes) return store(to, load(from));
  std::memcpy(to, from, kBytes);
}

// Calls to memcpy cost more than a short row does, and its string instructions start slowly.
TE_INLINE void copy_bytes(char* to, const char* from, int64_t bytes) {
  const auto in_words = [&](auto size) TE_LAMBDA {
    constexpr int64_t kSize = decltype(size)::value;
    for (int64_t i = 0; i + kSize < bytes; i += kSize) copy_word<kSize>(to + i, from + i);
    copy_word<kSize>(to + bytes - kSize, from + bytes - kSize);
  };
  if (bytes >= kVectorBytes) return in_words(std::integral_constant<int, kVectorBytes>{});
  if (bytes >= 16) return in_words(std::integral_constant<int, 16>{});
  if (bytes >= 4) return in_words(std::integral_constant<int, 4>{});
  if (bytes >= 1) return in_words(std::integral_constant<int, 1>{});
}

template <class Word>
TE_INLINE void repeat_word(char* to, const char* from, int64_t count) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  if (count < kLanes<Word>) {
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * sizeof word, &word, sizeof word);
    return;
  }
  const Vec<Word> pattern = Vec<Word>{} + word;
  char* const last = to + count * sizeof word - kVectorBytes;
  for (; to < last; to += kVectorBytes) std::memcpy(to, &pattern, kVectorBytes);
  std::memcpy(last, &pattern, kVectorBytes);
}

// Writes `count` copies of the `bytes` at `from`.
TE_INLINE void repeat_bytes(char* to, const char* from, int64_t bytes, int64_t count) {
  if (bytes == 4) return repeat_word<std::uint32_t>(to, from, count);
  if (bytes == 8) return repeat_word<std::uint64_t>(to, from, count);
  if (bytes == 2) return repeat_word<std::uint16_t>(to, from, count);
  if (bytes == 1) return repeat_word<std::uint8_t>(to, from, count);
  // A short pattern grows by doubling until it is worth copying with whole vectors.
  constexpr int64_t kPatternBytes = 1024, kFewCopies = 16;
  const int64_t total = bytes * count;
  for (int64_t done = 0; done < total;) {
    const int64_t size = lesser(bytes, total - done);
    copy_bytes(to + done, from, size);
    done += size;
    if (bytes < kPatternBytes && bytes % kVectorBytes != 0 && count > kFewCopies) {
      from = to;
      bytes = done;
    }
  }
}

}  // namespace torch_ext::cpu
