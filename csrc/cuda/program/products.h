// The products inside a launch that runs many steps. A block has so few sequences that their time
// goes to reading the matrix, which is packed so that each trip of a warp reads 512 adjacent bytes.
#pragma once

#include "cuda/block.h"
#include "cuda/formats.h"
#include "cuda/program/code.h"

namespace torch_ext::cuda::interpreter {

// Without tensor cores, a lane has adjacent columns at one depth. 2**across lanes lie side by side,
// and the rest of the warp is at the next depths.
template <class T>
struct alignas(16) Columns {
  static constexpr int kCount = 16 / sizeof(T);
  T values[kCount];
};

// With them, a trip is 16 columns by 16 depths, and lane 4g + q has depths 4q to 4q + 3.
constexpr int kFragmentSize = 16;

constexpr int kTrips = 8;  // in flight, which is enough to keep L2 busy

struct MatrixShape {
  int across, tiles, trips;

  static MatrixShape of(int64_t depth, int64_t columns, Format operand) {
    if (is_half(operand)) {
      return {0, int(ceil_div(columns, kFragmentSize)), int(ceil_div(depth, kFragmentSize))};
    }
    const int count = sizeof(uint4) / bytes_of(operand);
    int across = 0;
    while (1 << across < kWarp && kWarps * count << across < columns) ++across;
    return {across, int(ceil_div(columns, count << across)), int(ceil_div(depth, kWarp >> across))};
  }

  int64_t trip_bytes() const { return int64_t(tiles) * kWarp * sizeof(uint4); }
  int64_t bytes() const { return trips * trip_bytes(); }
};

TE_DEVICE unsigned half_pair(float low, float high, Format format) {
  return half_bits(low, format) | unsigned(half_bits(high, format)) << 16;
}

// `matrix` is [depth, columns].
template <class T>
void pack_matrix(const runtime::Matrix& matrix, MatrixShape shape, Format operand, uint4* packed) {
  each_cell(shape.trips, shape.tiles * kWarp, [=] __device__(int64_t trip, int64_t place) {
    const auto at = [&](int64_t depth, int64_t column) -> T {
      if (depth >= matrix.rows || column >= matrix.columns) return 0;
      const T* values = static_cast<const T*>(matrix.data);
      return values[depth * matrix.row_stride + column * matrix.column_stride];
    };
    const int64_t tile = place / kWarp, lane = place % kWarp;
    uint4* to = packed + trip * shape.tiles * kWarp + place;
    if (is_half(operand)) {
      const int64_t d = trip * kFragmentSize + lane % 4 * 4, i = tile * kFragmentSize + lane / 4;
      const auto word = [&](int64_t depth, int64_t column) {
        return half_pair(at(depth, column), at(depth + 1, column), operand);
      };
      *to = {word(d, i), word(d, i + 8), word(d + 2, i), word(d + 2, i + 8)};
      return;
    }
    const int64_t d = trip * (kWarp >> shape.across) + (lane >> shape.across);
    const int64_t i = ((tile << shape.across) + lane % (1 << shape.across)) * Columns<T>::kCount;
    Columns<T> own;
    unroll<Columns<T>::kCount>([&](auto k) { own.values[k] = at(d, i + k); });
    *reinterpret_cast<Columns<T>*>(to) = own;
  });
}

// One turn of a product's outer loop, for the first `rows` rows of the tile.
template <class T>
struct TileProduct {
  const Command& command;
  int o, rows;

  TE_DEVICE void operator()([[maybe_unused]] Format operand) const {
    const int tiles = command.matrix.tiles;
    for (int tile = threadIdx.x / kWarp; tile < tiles; tile += kWarps) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
      if constexpr (sizeof(T) == 4) {
        if (is_half(operand)) {
          operand == Format::kFloat16 ? on_tensor_cores<Format::kFloat16>(tile)
                                      : on_tensor_cores<Format::kBFloat16>(tile);
          continue;
        }
      }
#endif
      if (rows == 1 || kIsLean<T>) {
        TE_NO_UNROLL for (int row = 0; row < rows; ++row) plainly<1>(tile, row);
      } else {
        TE_NO_UNROLL for (int first = 0; first < rows; first += 4) plainly<4>(tile, first);
      }
    }
  }

 private:
  TE_DEVICE T* row_of(int vector, int row) const {
    const Vector& own = command.vectors[vector];
    const int outer_stride =
        vector == kResult ? command.inner.count : command.outer_strides[vector];
    return reinterpret_cast<T*>(own.data) + int64_t(row) * own.row_stride + o * outer_stride;
  }

  TE_DEVICE bool has_result(int row, unsigned column) const {
    return row < rows && column < command.inner.count;
  }

  TE_DEVICE T addend(int row, int column) const {
    if (!command.vectors[2].data || !has_result(row, column)) return 0;
    return row_of(2, row)[column * command.vectors[2].inner_stride];
  }

  // This lane's part of kTrips trips from `trip` on, at multiples of the tiles times the warp.
  static TE_DEVICE const uint4* trips_from(const PackedMatrix& matrix, int tile, int trip) {
    const bool is_near =
        trip + kTrips <= matrix.shared_trips || matrix.shared_trips == matrix.trips;
    const uint4* data =
        is_near ? reinterpret_cast<const uint4*>(shared_memory<char>() + matrix.shared_offset)
                : matrix.data;
    return data + (trip * matrix.tiles + tile) * kWarp + threadIdx.x % kWarp;
  }

  template <int kRows>
  TE_DEVICE void plainly(int tile, int first_row) const {
    constexpr int kCount = Columns<T>::kCount;
    const PackedMatrix matrix = command.matrix;
    const int lane = threadIdx.x % kWarp, across = command.detail, depth = command.depth.count;
    const int depths = kWarp >> across, own_depth = lane >> across;
    const int column = ((tile << across) + (lane & ((1 << across) - 1))) * kCount;
    const T* a = row_of(0, first_row);
    const int a_stride = command.vectors[0].row_stride;
    T sums[kRows][kCount];
    unroll<kRows>([&](auto r) {
      unroll<kCount>(
          [&](auto k) { sums[r][k] = own_depth ? 0 : addend(first_row + r, column + k); });
    });
    TE_NO_UNROLL for (int trip = 0; trip < matrix.trips; trip += kTrips) {
      const auto* from = reinterpret_cast<const Columns<T>*>(trips_from(matrix, tile, trip));
      Columns<T> b[kTrips];
      const int first_depth = trip * depths + own_depth;
      unroll<kTrips>([&](auto j) {
        b[j] = first_depth + j * depths < depth ? from[j * matrix.tiles * kWarp] : Columns<T>{};
      });
      unroll<kTrips>([&](auto j) {
        const int d = first_depth + j * depths;
        unroll<kRows>([&](auto r) {
          const T x = d < depth && (r == 0 || first_row + r < rows) ? a[r * a_stride + d] : 0;
          unroll<kCount>([&](auto k) { sums[r][k] += x * b[j].values[k]; });
        });
      });
    }
    TE_NO_UNROLL for (int distance = 1 << across; distance < kWarp; distance *= 2) {
      unroll<kRows * kCount>([&](auto k) {
        T& sum = sums[k / kCount][k % kCount];
        sum += __shfl_xor_sync(kAllLanes, sum, distance);
      });
    }
    if (own_depth) return;
    unroll<kRows>([&](auto r) {
      T* result = row_of(kResult, first_row + r) + column;
      unroll<kCount>([&](auto k) {
        if (has_result(first_row + r, column + k)) result[k] = sums[r][k];
      });
    });
  }

  // The matrix is mma's 16-row operand, and the tile's rows are its columns.
  template <Format kOperand>
  TE_DEVICE void on_tensor_cores(int tile) const {
    const PackedMatrix matrix = command.matrix;
    const int g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
    const int depth = g < rows ? command.depth.count : 0;
    const float* a = row_of(0, g);
    const auto row = [&](int k) { return 2 * q + k % 2; };
    const auto column = [&](int k) { return tile * kFragmentSize + g + k / 2 * 8; };
    float sums[2][4] = {};  // two chains hide some of mma's latency
    unroll<4>([&](auto k) { sums[0][k] = addend(row(k), column(k)); });
    TE_NO_UNROLL for (int trip = 0; trip < matrix.trips; trip += kTrips) {
      const uint4* from = trips_from(matrix, tile, trip);
      uint4 b[kTrips];
      unsigned x[kTrips][2];
      unroll<kTrips>([&](auto j) {
        b[j] = trip + j < matrix.trips ? from[j * matrix.tiles * kWarp] : uint4{};
      });
      unroll<2 * kTrips>([&](auto k) {
        const int d = (trip + k / 2) * kFragmentSize + 4 * q + k % 2 * 2;
        x[k / 2][k % 2] = half_pair(d < depth ? a[d] : 0, d + 1 < depth ? a[d + 1] : 0, kOperand);
      });
      unroll<kTrips>([&](auto j) {
        if (trip + j < matrix.trips)
          mma<kOperand>(sums[j % 2], {b[j].x, b[j].y, b[j].z, b[j].w}, x[j]);
      });
    }
    unroll<4>([&](auto k) {
      if (has_result(row(k), column(k)))
        row_of(kResult, row(k))[column(k)] = sums[0][k] + sums[1][k];
    });
  }
};

}  // namespace torch_ext::cuda::interpreter
