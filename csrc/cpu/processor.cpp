#include "cpu/processor.h"

#include <cstdlib>
#include <string_view>

#include "core/common.h"

#if defined(__AVX2__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace torch_ext::cpu {
namespace {

#if defined(__AVX2__)
// Not through __builtin_cpu_supports, whose list of features depends on the compiler's age.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Cpuid(unsigned leaf, unsigned part) { __get_cpuid_count(leaf, part, &eax, &ebx, &ecx, &edx); }
};
#endif

Features find_features() {
  Features found;
  const char* choice = std::getenv("TORCH_EXT_DOT_PRODUCTS");
  if (choice && std::string_view(choice) == "0") return found;
#if defined(__AVX512F__)
  constexpr unsigned kVnni = 1 << 11, kBfloat16 = 1 << 5, kAmx = 1 << 22 | 1 << 24 | 1 << 25;
  const Cpuid extensions(7, 0);
  found.int8_dot = extensions.ecx & kVnni;
  found.bfloat16_dot = Cpuid(7, 1).eax & kBfloat16;
  found.fast_bfloat16_dot = found.bfloat16_dot && Cpuid(0, 0).ebx != signature_INTEL_ebx;
  found.amx = found.bfloat16_dot && (extensions.edx & kAmx) == kAmx;
#elif defined(__AVX2__)
  constexpr unsigned kAvxVnni = 1 << 4;
  found.int8_dot = Cpuid(7, 1).eax & kAvxVnni;
#elif defined(__aarch64__) && defined(__linux__)
  found.int8_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  found.bfloat16_dot = found.fast_bfloat16_dot = getauxval(AT_HWCAP2) & HWCAP2_BF16;
#endif
  return found;
}

}  // namespace

const Features kFeatures = find_features();

bool may_use_amx() {
#if defined(__AVX512F__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // from Linux 5.16 on
  static const bool granted =
      kFeatures.amx && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
#else
  return false;
#endif
}

}  // namespace torch_ext::cpu

// For torch_ext/_library.py: bit 0 is bfloat16, bit 1 is int8, and bit 2 is AMX.
extern "C" TE_EXPORTED int torch_ext_dot_products() {
  using torch_ext::cpu::kFeatures;
  return kFeatures.bfloat16_dot + 2 * kFeatures.int8_dot + 4 * kFeatures.amx;
}
