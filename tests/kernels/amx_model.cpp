// A scalar model of Intel's matrix tiles, for processors that lack them.
//
// Preloaded into a process, it tells torch_ext's kernels that they run on an Intel processor with
// AMX. Each tile instruction then traps, and the model decodes and executes it, so what is tested
// is the library's own machine code. It ends the process wherever the hardware would fault. It
// needs `cpuid_fault` in /proc/cpuinfo. With AMX_MODEL=refuse, it denies the permission as Linux
// can.
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cmath>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

struct Configuration {
  std::uint8_t palette, start_row, reserved[14];
  std::uint16_t bytes[16];
  std::uint8_t rows[16];
};

__attribute__((tls_model("initial-exec"))) thread_local Configuration shapes;
__attribute__((tls_model("initial-exec"))) thread_local std::uint8_t tiles[8][16][64];
std::atomic<bool> permitted;
std::atomic<long> products;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX model: %s\n", rule);
  _exit(70);
}

long raw_syscall(long number, const long (&a)[6]) {
  register long r10 asm("r10") = a[3], r8 asm("r8") = a[4], r9 asm("r9") = a[5];
  asm volatile("syscall"
               : "+a"(number)
               : "D"(a[0]), "S"(a[1]), "d"(a[2]), "r"(r10), "r"(r8), "r"(r9)
               : "rcx", "r11", "memory");
  return number;
}

bool allow_cpuid(bool allowed) {
  return raw_syscall(SYS_arch_prctl, {ARCH_SET_CPUID, allowed}) == 0;
}

void answer_cpuid(int, siginfo_t* info, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const void* code = (const void*)registers[REG_RIP];
  require(info->si_code == SI_KERNEL && std::memcmp(code, "\x0f\xa2", 2) == 0, "a bad address");
  const unsigned leaf = registers[REG_RAX], part = registers[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(true);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(false);
  if (Dl_info caller; dladdr(code, &caller) && std::strstr(caller.dli_fname, "_kernels_avx512")) {
    if (leaf == 0) b = signature_INTEL_ebx;
    if (leaf == 7 && part == 0) d |= 1 << 22 | 1 << 24 | 1 << 25;
  }
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

// All the tile instructions have a three-byte VEX prefix, an opcode and a ModRM byte.
struct Instruction {
  int prefix, opcode, reg, rm, vvvv, length = 5;
  bool has_memory, has_sib = false;
  std::uint8_t* address = nullptr;
  std::int64_t stride = 0;  // the scaled index

  explicit Instruction(const greg_t* registers) {
    constexpr int kRegister[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
    const auto* code = (const std::uint8_t*)registers[REG_RIP];
    require(code[0] == 0xc4 && (code[1] & 31) == 2, "an illegal instruction");
    const int mod = code[4] >> 6, x = (~code[1] >> 6 & 1) * 8, b = (~code[1] >> 5 & 1) * 8;
    prefix = code[2] & 3, vvvv = ~code[2] >> 3 & 15, opcode = code[3];
    reg = code[4] >> 3 & 7, rm = code[4] & 7;
    if (!(has_memory = mod != 3)) return;
    int base = rm;
    if ((has_sib = rm == 4)) {
      const int sib = code[length++], index = x + (sib >> 3 & 7);
      if (index != 4) stride = registers[kRegister[index]] * (1 << (sib >> 6));
      base = sib & 7;
    }
    const bool has_base = mod != 0 || base != 5;
    std::int32_t displacement = 0;
    if (mod == 1) {
      displacement = std::int8_t(code[length++]);
    } else if (mod == 2 || !has_base) {
      std::memcpy(&displacement, code + length, 4);
      length += 4;
    }
    const greg_t relative = has_sib ? 0 : registers[REG_RIP] + length;
    address =
        (std::uint8_t*)((has_base ? registers[kRegister[b + base]] : relative) + displacement);
  }
};

void configure(const std::uint8_t* from) {
  std::memcpy(&shapes, from, sizeof shapes);
  require(shapes.palette == 1 && shapes.start_row == 0, "palette 1 from row 0 is expected");
  for (const int byte : shapes.reserved) require(byte == 0, "a reserved byte is set");
  for (int i = 0; i < 16; ++i) {
    require(shapes.bytes[i] <= (i < 8 ? 64 : 0) && shapes.rows[i] <= (i < 8 ? 16 : 0) &&
                !shapes.bytes[i] == !shapes.rows[i],
            "a tile has an impossible shape");
  }
  std::memset(tiles, 0, sizeof tiles);
}

auto& tile(int index) {
  require(permitted, "a tile is used without Linux's permission");
  require(shapes.palette == 1 && index < 8 && shapes.rows[index], "a tile is not configured");
  require(shapes.bytes[index] % 4 == 0, "a tile's rows are not whole words");
  return tiles[index];
}

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0 : x; }

float bfloat16_at(const std::uint8_t* bytes) {
  float x = 0;
  std::memcpy((char*)&x + 2, bytes, 2);
  return flushed(x);
}

// add(sum, a's word, b's word) for each word of depth.
template <class Sum, class Add>
void multiply(int c, int a, int b, const Add& add) {
  require(c != a && c != b && a != b, "a product's tiles are not distinct");
  auto &sums = tile(c), &left = tile(a), &right = tile(b);
  require(shapes.rows[c] == shapes.rows[a] && shapes.bytes[c] == shapes.bytes[b] &&
              shapes.bytes[a] == 4 * shapes.rows[b],
          "a product's tiles do not fit together");
  for (int m = 0; m < shapes.rows[c]; ++m) {
    Sum row[16];
    std::memcpy(row, sums[m], sizeof row);
    for (int k = 0; k < shapes.rows[b]; ++k) {
      for (int n = 0; n < shapes.bytes[c] / 4; ++n) add(row[n], left[m] + 4 * k, right[k] + 4 * n);
    }
    std::memcpy(sums[m], row, sizeof row);
  }
  ++products;
}

void execute(int, siginfo_t*, void* context) {
  enum Prefix { kNone, k66, kF3, kF2 };
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction op(registers);
  const auto is = [&](Prefix prefix, int opcode) {
    return op.prefix == prefix && op.opcode == opcode;
  };
  if (is(kNone, 0x49) && op.has_memory) {  // ldtilecfg
    configure(op.address + op.stride);
  } else if (is(kNone, 0x49)) {  // tilerelease
    shapes = {};
  } else if (is(kF2, 0x49)) {  // tilezero
    std::memset(tile(op.reg), 0, sizeof tiles[0]);
  } else if ((is(kF2, 0x4b) || is(kF3, 0x4b)) && op.has_sib) {  // tileloadd, tilestored
    auto& own = tile(op.reg);
    for (int row = 0; row < shapes.rows[op.reg]; ++row) {
      std::uint8_t* memory = op.address + row * op.stride;
      op.prefix == kF2 ? std::memcpy(own[row], memory, shapes.bytes[op.reg])
                       : std::memcpy(memory, own[row], shapes.bytes[op.reg]);
    }
  } else if (is(kF3, 0x5c)) {  // tdpbf16ps
    multiply<float>(op.reg, op.rm, op.vvvv, [](float& sum, auto* a, auto* b) {
      for (int i = 0; i < 4; i += 2) sum = flushed(sum + bfloat16_at(a + i) * bfloat16_at(b + i));
    });
  } else if (is(kF2, 0x5e)) {  // tdpbssd
    multiply<std::uint32_t>(op.reg, op.rm, op.vvvv, [](std::uint32_t& sum, auto* a, auto* b) {
      for (int i = 0; i < 4; ++i) sum += std::int8_t(a[i]) * std::int8_t(b[i]);
    });
  } else {
    require(false, "an instruction that is not modelled");
  }
  registers[REG_RIP] += op.length;
}

void handle(int signal, void (*handler)(int, siginfo_t*, void*)) {
  struct sigaction action = {};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO;
  sigaction(signal, &action, nullptr);
}

__attribute__((constructor)) void start() {
  unsetenv("LD_PRELOAD");
  handle(SIGSEGV, answer_cpuid);
  handle(SIGILL, execute);
  require(allow_cpuid(false), "CPUID cannot be intercepted");
}

__attribute__((destructor)) void report() { std::printf("AMX model: %ld products\n", +products); }

}  // namespace

extern "C" long syscall(long number, ...) noexcept {
  va_list list;
  va_start(list, number);
  long arguments[6];
  for (long& argument : arguments) argument = va_arg(list, long);
  va_end(list);
  long result;
  if (number == SYS_arch_prctl && arguments[0] == 0x1023 && arguments[1] == 18) {
    const char* choice = std::getenv("AMX_MODEL");
    permitted = !choice || std::strcmp(choice, "refuse") != 0;
    result = permitted ? 0 : -ENOSPC;
  } else {
    result = raw_syscall(number, arguments);
  }
  if (result >= 0 || result < -4095) return result;
  errno = -result;
  return -1;
}
