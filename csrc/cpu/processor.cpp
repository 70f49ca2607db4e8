#include "cpu/processor.h"

#include <cstdlib>
#include <string_view>

#include "core/common.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace torch_ext::cpu {
namespace {

Features find_features() {
  const char* choice = std::getenv("TORCH_EXT_DOT_PRODUCTS");
  if (choice && std::string_view(choice) == "0") return {};
#if defined(__AVX512F__)
  __builtin_cpu_init();
  return {bool(__builtin_cpu_supports("avx512bf16")), bool(__builtin_cpu_supports("avx512vnni"))};
#elif defined(__aarch64__) && defined(__linux__)
  return {bool(getauxval(AT_HWCAP2) & HWCAP2_BF16), bool(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)};
#else
  return {};
#endif
}

}  // namespace

const Features kFeatures = find_features();

}  // namespace torch_ext::cpu

// For torch_ext/_library.py: bit 0 is bfloat16, and bit 1 is int8.
extern "C" TE_EXPORTED int torch_ext_dot_products() {
  return torch_ext::cpu::kFeatures.bfloat16_dot + 2 * torch_ext::cpu::kFeatures.int8_dot;
}
