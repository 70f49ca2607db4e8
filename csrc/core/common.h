// What every layer shares: function attributes, integer helpers and error reporting.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <utility>

#ifdef __CUDACC__
#define TE_INLINE __host__ __device__ __forceinline__
#define TE_RARE __host__ __device__ __noinline__
#define TE_LAMBDA
#elif defined(TE_FLATTENS) && !defined(__clang__)
// For a file whose entry points have the attribute `flatten`. GCC would otherwise optimise deeply
// nested lambdas again at every level, which doubles its time.
#define TE_INLINE inline
#define TE_RARE __attribute__((noinline))
#define TE_LAMBDA
#else
#define TE_INLINE inline __attribute__((always_inline))
#define TE_RARE __attribute__((noinline))
#define TE_LAMBDA __attribute__((always_inline))
#endif

#define TE_EXPORTED __attribute__((visibility("default")))
#define TE_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

// The message's parts are evaluated only on failure.
#define TE_CHECK(condition, ...)                                   \
  do {                                                             \
    if (TE_UNLIKELY(!(condition))) ::torch_ext::fail(__VA_ARGS__); \
  } while (false)

namespace torch_ext {

using std::int64_t;

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

// An array's sizes, which print as [2, 3].
struct Sizes {
  const int64_t* data = nullptr;
  size_t rank = 0;

  friend std::ostream& operator<<(std::ostream& out, Sizes sizes) {
    out << "[";
    for (size_t i = 0; i < sizes.rank; ++i) out << (i ? ", " : "") << sizes.data[i];
    return out << "]";
  }
};

// An argument's name in messages. It is only put together on failure.
struct Name {
  const char *text, *prefix;
  Name(const char* text = "", const char* prefix = "") : text(text), prefix(prefix) {}
  friend std::ostream& operator<<(std::ostream& out, Name name) {
    return out << name.prefix << name.text;
  }
};

TE_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
TE_INLINE int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
TE_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
TE_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin = 0, end = 0;
  TE_INLINE int64_t size() const { return end - begin; }
};

// One of `parts` near-equal pieces of [0, count), cut at multiples of `grain`.
TE_INLINE Range split(int64_t count, int64_t part, int64_t parts, int64_t grain = 1) {
  if (parts == 1) return {0, count};
  const int64_t grains = ceil_div(count, grain);
  return {lesser(count, ceil_div(grains * part, parts) * grain),
          lesser(count, ceil_div(grains * (part + 1), parts) * grain)};
}

// A number in a type. Unlike std::integral_constant, it converts in device code too.
template <int kValue>
struct Constant {
  static constexpr int value = kValue;
  TE_INLINE constexpr operator int() const { return kValue; }
};

// Calls body(Constant<i>{}) for i in [kFirst, kEnd), so that arrays indexed by i can be registers.
template <int kEnd, int kFirst = 0, class Body>
TE_INLINE void unroll(const Body& body) {
  if constexpr (kFirst < kEnd) {
    body(Constant<kFirst>{});
    unroll<kEnd, kFirst + 1>(body);
  }
}

// A short list that can be a kernel argument.
template <class Item, int kCapacity>
struct FixedList {
  Item items[kCapacity] = {};
  int size = 0;

  void add(const Item& item) {
    TE_CHECK(size < kCapacity, "internal error: a list has room for ", kCapacity, " items");
    items[size++] = item;
  }
  TE_INLINE const Item& operator[](int i) const { return items[i]; }
  TE_INLINE const Item* begin() const { return items; }
  TE_INLINE const Item* end() const { return items + size; }
};

}  // namespace torch_ext
