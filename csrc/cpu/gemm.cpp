#include "cpu/gemm.h"

#include <array>

namespace torch_ext::cpu {
namespace {

// A tile's sums, one row of B and one value of A must fit the registers.
constexpr int kTileRows = kRegisters / 4, kTileStrips = 8;
constexpr int widest_tile(int rows) {
  const int fitting = (kRegisters - 1) / (rows + (rows > 1));
  return fitting < kTileStrips ? fitting : kTileStrips;
}

// Long sums are cut so that a tile's part of B stays in cache; this also shortens rounding chains.
constexpr int64_t kDepthBlock = 256, kDepthWorthPrefetching = 128;
constexpr size_t kCachedBytes = 384 << 10;  // a larger B does not stay in a core's own cache

template <class T>
struct Tile {
  RowList<const T> a;
  int64_t a_step;
  const T* b;
  const T* ahead;  // a vector of this is prefetched per step of the sum, if it is not null
  int64_t strip_stride, depth;
  RowList<T> c;
  const At<T, false>* strips;
  bool whole_strips, accumulate;
};

template <class T, int kRows, int kStrips>
void multiply_tile(const Tile<T>& tile) {
  const T* a[kRows];
  TE_UNROLL for (int i = 0; i < kRows; ++i) a[i] = tile.a.rows[i] + tile.a.offset;
  if (tile.depth >= kDepthWorthPrefetching) {
    TE_UNROLL for (int i = 0; i < kRows; ++i) {
      TE_UNROLL for (int j = 0; j < kStrips; ++j) {
        __builtin_prefetch(tile.c.rows[i] + tile.c.offset + tile.strips[j].index, 1);
      }
    }
  }
  Vec<T> sums[kRows][kStrips] = {};
  const auto add_products = [&](bool fetches) TE_LAMBDA {
    const int64_t a_step = tile.a_step, strip_stride = tile.strip_stride;
    const std::uintptr_t ahead = std::uintptr_t(tile.ahead) - std::uintptr_t(tile.b);
    const T* b = tile.b;
    const T* const end = b + tile.depth * kLanes<T>;
    int64_t k = 0;
    do {
      if (fetches) __builtin_prefetch((const void*)(std::uintptr_t(b) + ahead), 0, 2);
      Vec<T> b_row[kStrips];
      TE_UNROLL for (int j = 0; j < kStrips; ++j) b_row[j] = load(b + j * strip_stride);
      TE_UNROLL for (int i = 0; i < kRows; ++i) {
        const T value = a[i][k];
        TE_UNROLL for (int j = 0; j < kStrips; ++j) sums[i][j] += value * b_row[j];
      }
      k += a_step;
      b += kLanes<T>;
    } while (b != end);
  };
  kRows > 2 && tile.ahead ? add_products(true) : add_products(false);

  const auto write = [&](auto strip_at, bool accumulate) TE_LAMBDA {
    TE_UNROLL for (int i = 0; i < kRows; ++i) {
      T* c = tile.c.rows[i] + tile.c.offset;
      TE_UNROLL for (int j = 0; j < kStrips; ++j) {
        const auto at = strip_at(j);
        at.store(c, accumulate ? at.load(c) + sums[i][j] : sums[i][j]);
      }
    }
  };
  const auto whole = [&](int j) TE_LAMBDA { return At<T, true>{tile.strips[j].index}; };
  if (!tile.whole_strips) {
    write([&](int j) TE_LAMBDA { return tile.strips[j]; }, tile.accumulate);
  } else if (tile.accumulate) {
    write(whole, true);
  } else {
    write(whole, false);
  }
}

template <class T>
using TileKernel = void (*)(const Tile<T>&);

template <class T, int kIndex>
constexpr TileKernel<T> tile_kernel() {
  constexpr int kRows = kIndex / kTileStrips + 1, kStrips = kIndex % kTileStrips + 1;
  if constexpr (kStrips <= widest_tile(kRows)) {
    return multiply_tile<T, kRows, kStrips>;
  } else {
    return nullptr;
  }
}

template <class T, int... kIndex>
constexpr auto tile_kernels(std::integer_sequence<int, kIndex...>) {
  return std::array<TileKernel<T>, sizeof...(kIndex)>{tile_kernel<T, kIndex>()...};
}

// Cuts `count` into the fewest pieces of at most `limit`, evenly, since thin tiles run slowly.
struct EvenPieces {
  int pieces, small, large_pieces;
  EvenPieces(int count, int limit)
      : pieces((count + limit - 1) / limit), small(count / pieces), large_pieces(count % pieces) {}
  int size(int piece) const { return small + (piece < large_pieces); }
};

template <class T>
void multiply_packed(int rows, RowList<const T> a, const Operand<T>& b, RowList<T> c,
                     bool accumulate, int64_t a_step, Upcoming<T> upcoming) {
  static constexpr auto kKernels =
      tile_kernels<T>(std::make_integer_sequence<int, kTileRows * kTileStrips>{});
  const EvenPieces heights(rows, kTileRows);
  const EvenPieces widths(b.columns.strips(), widest_tile(heights.size(0)));
  const EvenPieces depths(b.depth, kDepthBlock);
  const bool streams = b.columns.packed_size(b.depth) * sizeof(T) > kCachedBytes;
  At<T, false> strips[kTileStrips];
  Tile<T> tile{a, a_step, nullptr, nullptr, b.depth * kLanes<T>, 0, c, strips, true, accumulate};
  int64_t k = 0, fetched = 0;
  for (int slab = 0; slab < depths.pieces; ++slab, k += tile.depth, tile.accumulate = true) {
    tile.depth = depths.size(slab);
    tile.a.offset = a.offset + k * a_step;
    for (int panel = 0, strip = 0; panel < widths.pieces; strip += widths.size(panel++)) {
      const int width = widths.size(panel);
      tile.b = b.data + strip * tile.strip_stride + k * kLanes<T>;
      tile.whole_strips = true;
      for (int j = 0; j < width; ++j) {
        strips[j] = b.columns.strip(strip + j);
        tile.whole_strips &= strips[j].count == kLanes<T>;
      }
      for (int band = 0, row = 0; band < heights.pieces; row += heights.size(band++)) {
        tile.a.rows = a.rows + row;
        tile.c.rows = c.rows + row;
        // While a panel is in use its bands fetch the next one, a strip each.
        tile.ahead = nullptr;
        if (streams && band < width && strip + width + band < b.columns.strips()) {
          tile.ahead = tile.b + (width + band) * tile.strip_stride;
        } else if (fetched < upcoming.size) {
          tile.ahead = upcoming.data + std::exchange(fetched, fetched + tile.depth * kLanes<T>);
        }
        kKernels[(heights.size(band) - 1) * kTileStrips + width - 1](tile);
      }
    }
  }
}

// Dot products of one vector with `count` consecutive rows of a weight.
template <class T>
TE_INLINE Vec<T> dot_rows(const T* vector, const T* weight, int64_t depth, int count) {
  constexpr int kGroup = kLanes<T> < 4 ? kLanes<T> : 4;  // few streams suit the prefetcher
  Vec<T> sums[kLanes<T>] = {};
  TE_UNROLL for (int first = 0; first < kLanes<T>; first += kGroup) {
    each_vector<T>({0, depth}, [&](auto at) TE_LAMBDA {
      const Vec<T> value = at.load(vector);
      TE_UNROLL for (int i = first; i < first + kGroup; ++i) {
        if (i < count) sums[i] += value * at.load(weight + i * depth);
      }
    });
  }
  return sum_each<T>(sums);
}

template <class T>
void multiply_in_place(int rows, RowList<const T> a, const Operand<T>& b, RowList<T> c,
                       bool accumulate) {
  for (int s = 0; s < b.columns.strips(); ++s) {
    const auto strip = b.columns.strip(s);
    const T* weight = b.data + strip.index * b.depth;
    for (int i = 0; i < rows; ++i) {
      const T* vector = a.rows[i] + a.offset;
      T* out = c.rows[i] + c.offset;
      const Vec<T> sums = strip.count == kLanes<T> ? dot_rows(vector, weight, b.depth, kLanes<T>)
                                                   : dot_rows(vector, weight, b.depth, strip.count);
      strip.store(out, accumulate ? strip.load(out) + sums : sums);
    }
  }
}

}  // namespace

template <class T>
void pack_transposed(T* packed, const Columns<T>& columns, Range strips, const T* weight,
                     int64_t depth) {
  for (int64_t s = strips.begin; s < strips.end; ++s) {
    const auto strip = columns.strip(s);
    const T* from = weight + strip.index * depth;
    T* to = packed + s * depth * kLanes<T>;
    each_vector<T>({0, depth}, [&](auto at) TE_LAMBDA {
      Vec<T> square[kLanes<T>];
      TE_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
        square[i] = i < strip.count ? at.load(from + i * depth) : Vec<T>{};
      }
      transpose<T>(square);
      TE_UNROLL for (int k = 0; k < kLanes<T>; ++k) {
        if (k < at.count) store(to + (at.index + k) * kLanes<T>, square[k]);
      }
    });
  }
}

template <class T>
void multiply(int rows, RowList<const T> a, const Operand<T>& b, RowList<T> c, bool accumulate,
              int64_t a_step, Upcoming<T> upcoming) {
  if (rows == 0 || b.columns.strips() == 0) return;
  if (b.packed && b.depth > 0) {
    multiply_packed(rows, a, b, c, accumulate, a_step, upcoming);
  } else {
    multiply_in_place(rows, a, b, c, accumulate);
  }
}

#define TE_INSTANTIATE(T)                                                                     \
  template void pack_transposed(T*, const Columns<T>&, Range, const T*, int64_t);             \
  template void multiply(int, RowList<const T>, const Operand<T>&, RowList<T>, bool, int64_t, \
                         Upcoming<T>);
TE_INSTANTIATE(float)
TE_INSTANTIATE(double)

}  // namespace torch_ext::cpu
