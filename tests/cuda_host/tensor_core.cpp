// A model of `mma`, and of the half types.
//
// Which element of a matrix a lane's register holds is given as NVIDIA's CuTe library gives it
// (cute/atom/mma_traits_sm80.hpp), and not as the kernels work it out: each digit of the lane's and
// of the value's number has a stride, and their sum is the element's index in column-major order.
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <initializer_list>

#include "cuda/instructions.h"

std::uint16_t torch_ext::cuda::float16_bits(float x) { return c10::Half(x).x; }
float torch_ext::cuda::float16_value(std::uint16_t bits) {
  return c10::Half(bits, c10::Half::from_bits());
}

namespace cuda_host {
namespace {

using torch_ext::Format;

constexpr int kRows = 16, kColumns = 8, kLanes = 32;

// A lane's digits count to 4 and to 8, and a value's are binary.
struct Placement {
  int lane_strides[2], value_strides[3];

  constexpr int index(int lane, int value) const {
    int index = lane % 4 * lane_strides[0] + lane / 4 * lane_strides[1];
    for (int digit = 0; digit < 3; ++digit) index += (value >> digit & 1) * value_strides[digit];
    return index;
  }
};

// A is [row, depth], B is [column, depth], and the sums are [row, column].
constexpr Placement kHalfA{{32, 1}, {16, 8, 128}}, kHalfB{{16, 1}, {8, 64}};
constexpr Placement kTf32A{{16, 1}, {8, 64}}, kTf32B{{8, 1}, {32}};
constexpr Placement kSums{{32, 1}, {16, 8}};

float value_of(const unsigned* words, int index, Format operand) {
  if (!is_half(operand)) return __uint_as_float(words[index] & 0xffffe000);
  const std::uint16_t bits = words[index / 2] >> 16 * (index % 2);
  return operand == Format::kFloat16 ? torch_ext::cuda::float16_value(bits)
                                     : __uint_as_float(unsigned(bits) << 16);
}

// The products are exact. Tensor cores are reported to round their sum this way.
float towards_zero(double x) {
  const float nearest = x;
  return std::abs(nearest) > std::abs(x) ? std::nextafter(nearest, 0.f) : nearest;
}

template <int kDepth>
void multiply(Fragments* const (&lanes)[kLanes], const Placement& in_a, const Placement& in_b) {
  float a[kDepth * kRows], b[kDepth * kColumns];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Fragments& own = *lanes[lane];
    for (int i = 0; i < kDepth / 2; ++i) a[in_a.index(lane, i)] = value_of(own.a, i, own.operand);
    for (int i = 0; i < kDepth / 4; ++i) b[in_b.index(lane, i)] = value_of(own.b, i, own.operand);
  }
  double products[kColumns][kRows] = {};
  for (int k = 0; k < kDepth; ++k) {
    for (int column = 0; column < kColumns; ++column) {
      for (int row = 0; row < kRows; ++row) {
        products[column][row] += double(a[k * kRows + row]) * b[k * kColumns + column];
      }
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int index = kSums.index(lane, i);
      float& sum = lanes[lane]->sums[i];
      sum = towards_zero(sum + products[index / kRows][index % kRows]);
    }
  }
}

}  // namespace

void multiply_fragments(Fragments* const (&lanes)[32]) {
  is_half(lanes[0]->operand) ? multiply<16>(lanes, kHalfA, kHalfB)
                             : multiply<8>(lanes, kTf32A, kTf32B);
}

}  // namespace cuda_host
