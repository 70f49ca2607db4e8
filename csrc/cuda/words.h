// Data of any type moves in the widest words that its addresses allow.
#pragma once

#include "core/common.h"

namespace torch_ext::cuda {

struct alignas(16) WideWord {
  std::uint64_t low, high;
};

// Calls body(Word{}), for a word whose size divides each of these addresses and byte counts.
template <class Body, class... Multiples>
void with_word(const Body& body, Multiples... multiples) {
  const std::uintptr_t bits = (std::uintptr_t(multiples) | ...);
  if (bits % 16 == 0) return body(WideWord{});
  if (bits % 8 == 0) return body(std::uint64_t{});
  if (bits % 4 == 0) return body(std::uint32_t{});
  if (bits % 2 == 0) return body(std::uint16_t{});
  body(std::uint8_t{});
}

}  // namespace torch_ext::cuda
