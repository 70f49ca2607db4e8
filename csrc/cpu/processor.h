// The instructions for narrow products that this processor has, beyond those of the build.
#pragma once

namespace torch_ext::cpu {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr bool kMayHaveBfloat16Dot = true;
#else
constexpr bool kMayHaveBfloat16Dot = false;
#endif

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kMayHaveInt8Dot = true;
#else
constexpr bool kMayHaveInt8Dot = false;
#endif

struct Features {
  bool bfloat16_dot = false, int8_dot = false;
  bool fast_bfloat16_dot = false;  // Intel's is slower than float32 arithmetic
  bool amx = false;                // Intel's matrix tiles, which only the AVX-512 build looks for
};

// Found at load. TORCH_EXT_DOT_PRODUCTS=0 turns all of them off.
extern const Features kFeatures;

// Whether the processor has AMX and Linux lets this process use it. The first call asks, since a
// yes makes every signal frame larger, which a program without narrow products has no need of.
bool may_use_amx();

}  // namespace torch_ext::cpu
