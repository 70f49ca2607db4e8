#pragma once

#include <cstring>

namespace torch_ext {

// Whether make_plain() would change nothing in any direction's cell.
template <class Cell>
bool are_plain(const Cell* cells, int directions) {
  for (int d = 0; d < directions; ++d) {
    Cell plain;
    std::memcpy(&plain, cells + d, sizeof plain);  // padding included
    plain.make_plain();
    if (std::memcmp(&plain, cells + d, sizeof plain) != 0) return false;
  }
  return true;
}

}  // namespace torch_ext
