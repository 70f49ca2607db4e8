#pragma once

#include "core/common.h"

namespace torch_ext {

// A matrix whose columns are summed, each element times one of `factors` if that is not null.
template <class T>
struct Summands {
  const T* values;
  int64_t stride;
  const T* factors = nullptr;
  int64_t factor_stride = 0;
};

}  // namespace torch_ext
