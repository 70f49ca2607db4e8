// Preloaded into a process, makes the processor report no more than AVX2. ONNX Runtime has no
// setting for that. It needs Linux on x86-64, with `cpuid_fault` in /proc/cpuinfo.
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

bool allow_cpuid(bool allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed) == 0; }

void answer_cpuid(int, siginfo_t* info, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const char kCpuid[] = {0x0f, char(0xa2)};
  if (info->si_code != SI_KERNEL || std::memcmp((void*)registers[REG_RIP], kCpuid, sizeof kCpuid)) {
    signal(SIGSEGV, SIG_DFL);  // a real fault, which now repeats
    return;
  }
  const unsigned leaf = registers[REG_RAX], part = registers[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(true);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(false);
  if (leaf == 7 && part == 0) {
    b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
    c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI);
    d &= ~(bit_AVX512FP16 | bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8);
  } else if (leaf == 7 && part == 1) {
    a = d = 0;  // AVX-VNNI, BF16 and their successors
  }
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += sizeof kCpuid;
}

__attribute__((constructor)) void hide() {
  unsetenv("LD_PRELOAD");  // the compiler, which the benchmark runs, has a handler of its own
  struct sigaction action = {};
  action.sa_sigaction = answer_cpuid;
  action.sa_flags = SA_SIGINFO;
  if (sigaction(SIGSEGV, &action, nullptr) != 0 || !allow_cpuid(false)) {
    std::perror("cannot intercept CPUID");
    std::exit(1);
  }
}

}  // namespace
