// The instructions for narrow products that this processor has, beyond those of the build.
#pragma once

namespace torch_ext::cpu {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr bool kMayHaveDots = true;
#else
constexpr bool kMayHaveDots = false;
#endif

struct Features {
  bool bfloat16_dot = false, int8_dot = false;
};

// Found at load. TORCH_EXT_DOT_PRODUCTS=0 turns both off.
extern const Features kFeatures;

}  // namespace torch_ext::cpu
