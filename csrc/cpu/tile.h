// The innermost loop of a product: a few rows by a few strips, with the sums in registers.
#pragma once

#include "cpu/dots.h"
#include "cpu/gemm.h"

namespace torch_ext::cpu {

constexpr int kTileRows = 6, kTileStrips = 8;

// The sums, one line of B and one word of A must fit the registers. A single row keeps none of B.
template <class Dot>
constexpr int widest_tile(int rows) {
  const int fitting = (kRegisters - 1 - Dot::kSpareRegisters) / (rows + (rows > 1));
  const int wanted = rows <= 2 ? kTileStrips : rows <= 4 ? 6 : 4;
  return fitting < wanted ? fitting : wanted;
}

template <class Dot>
constexpr int kTallestTile = Dot::kMostRows - (widest_tile<Dot>(Dot::kMostRows) == 1);

template <class T>
struct Tile {
  RowList<const T> a;
  const Strip<T>* strips;
  RowList<T> c;
  int rows;
  int64_t a_step, b_step;
  int64_t b_offset, words;  // the part of the depth to cover
  const T* ahead;           // this is prefetched at the pace of one strip
  bool whole_strips, accumulate;
  // For int8.
  const float* row_scales;
  int64_t b_scales;  // where each strip has its scales, and after them its sums
};

// The sums of a tile with a strip that is only partly wanted.
template <class T>
TE_RARE void write_lanes(const Tile<T>& tile, int rows, int strips, const Vec<T>* sums) {
  for (int j = 0; j < strips; ++j) {
    const Strip<T> strip = tile.strips[j];
    const auto write = [&](auto lanes) TE_LAMBDA {
      for (int i = 0; i < rows; ++i) {
        T* c = tile.c.rows[i] + tile.c.offset + strip.column;
        const Vec<T> sum = sums[i * strips + j];
        lanes.store(c, tile.accumulate ? lanes.load(c) + sum : sum);
      }
    };
    strip.lanes.whole() ? write(At<T, true>{0}) : write(strip.lanes);
  }
}

template <class Dot, int kRows, int kStrips, class T = typename Dot::Scalar>
TE_INLINE void multiply_tile(const Tile<T>& tile) {
  using Word = typename Dot::Word;
  constexpr int64_t kWordsWorthPrefetching = 24;
  const T *a[kRows], *b[kStrips];
  TE_UNROLL for (int i = 0; i < kRows; ++i) a[i] = tile.a.rows[i] + tile.a.offset;
  TE_UNROLL for (int j = 0; j < kStrips; ++j) b[j] = tile.strips[j].data + tile.b_offset;
  if (kRows > 2 && tile.words >= kWordsWorthPrefetching) {
    TE_UNROLL for (int i = 0; i < kRows; ++i) {
      TE_UNROLL for (int j = 0; j < kStrips; ++j) {
        __builtin_prefetch(tile.c.rows[i] + tile.c.offset + tile.strips[j].column, 1);
      }
    }
  }
  typename Dot::Sum totals[kRows][kStrips] = {};
  if constexpr (Dot::kFormat == Format::kInt8) {
    // The first slab takes back what A's offset adds to them all.
    if (Dot::kOffset != 0 && tile.b_offset == 0) {
      TE_UNROLL for (int j = 0; j < kStrips; ++j) {
        const Words start =
            (Words)load(b[j] + tile.b_scales + tile.b_step) * -std::uint32_t(Dot::kOffset);
        TE_UNROLL for (int i = 0; i < kRows; ++i) totals[i][j] = start;
      }
    }
  }
  const int64_t a_step = tile.a_step, b_step = tile.b_step, end = tile.words * b_step;
  const std::uintptr_t ahead = std::uintptr_t(tile.ahead);
  int64_t k = 0, line = 0;
  do {
    if (kRows > 2) __builtin_prefetch((const void*)(ahead + line * sizeof(T)), 0, 2);
    TE_UNROLL for (int pass = 0; pass < Dot::kPasses; ++pass) {
      Vec<T> b_line[kStrips];
      if (kRows > 1) {
        if (pass > 0) asm("" : "+r"(line));  // loading again is cheaper than keeping
        TE_UNROLL for (int j = 0; j < kStrips; ++j) {
          b_line[j] = Dot::unpack(load(b[j] + line), pass);
          if (kRows <= 3) pin(b_line[j]);  // or GCC loads it again for each row
        }
      }
      TE_UNROLL for (int i = 0; i < kRows; ++i) {
        Word word;
        std::memcpy(&word, a[i] + k + pass, sizeof word);
        const Vec<Word> words = word - Vec<Word>{};
        TE_UNROLL for (int j = 0; j < kStrips; ++j) {
          Dot::add(totals[i][j], words,
                   kRows > 1 ? b_line[j] : Dot::unpack(load(b[j] + line), pass));
        }
      }
    }
    k += a_step;
    line += b_step;
  } while (line != end);

  Vec<T> sums[kRows][kStrips];
  TE_UNROLL for (int i = 0; i < kRows; ++i) {
    TE_UNROLL for (int j = 0; j < kStrips; ++j) {
      pin(totals[i][j]);
      if constexpr (Dot::kFormat == Format::kInt8) {
        sums[i][j] = __builtin_convertvector((Bits<float>)totals[i][j], Floats) *
                     load(tile.strips[j].data + tile.b_scales) * (tile.row_scales[i] / Dot::kGain);
      } else {
        sums[i][j] = totals[i][j];
      }
    }
  }
  if (!tile.whole_strips) {
    Vec<T> copy[kRows * kStrips];
    TE_UNROLL for (int i = 0; i < kRows * kStrips; ++i) copy[i] = sums[i / kStrips][i % kStrips];
    return write_lanes(tile, kRows, kStrips, copy);
  }
  int64_t columns[kStrips];
  TE_UNROLL for (int j = 0; j < kStrips; ++j) columns[j] = tile.strips[j].column + tile.c.offset;
  if (tile.accumulate) {
    TE_UNROLL for (int i = 0; i < kRows; ++i) {
      TE_UNROLL for (int j = 0; j < kStrips; ++j) sums[i][j] += load(tile.c.rows[i] + columns[j]);
    }
  }
  TE_UNROLL for (int i = 0; i < kRows; ++i) {
    T* c = tile.c.rows[i];
    TE_UNROLL for (int j = 0; j < kStrips; ++j) store(c + columns[j], sums[i][j]);
  }
}

template <class Dot, int kRows, int kStrips>
TE_EXTENDED __attribute__((flatten)) void extended_tile(const Tile<float>& tile) {
  multiply_tile<Dot, kRows, kStrips>(tile);
}

// A dot's tiles, and what the loops around them need to know of it.
template <class T>
struct Tiles {
  using Kernel = void (*)(const Tile<T>&);
  // By rows, then strips. The last rows' entries serve any taller tile too.
  Kernel kernels[kTileRows][kTileStrips];
  int widest[kTileRows];
  int tallest, passes;
  int slab, grain;  // the most words in one sum, and what a sum should be a multiple of
  // Converts `count` values of each row of A, with its factor for int8. Null if none is needed.
  void (*prepare)(int rows, RowList<const T> a, int64_t count, const float* scales, T* const* to);
};

template <class Dot, int kIndex>
constexpr typename Tiles<typename Dot::Scalar>::Kernel tile_kernel() {
  constexpr int kRows = kIndex / kTileStrips + 1, kStrips = kIndex % kTileStrips + 1;
  if constexpr (kRows > kTallestTile<Dot> || kStrips > widest_tile<Dot>(kRows)) {
    return nullptr;
  } else if constexpr (Dot::kExtended) {
    return extended_tile<Dot, kRows, kStrips>;
  } else {
    return multiply_tile<Dot, kRows, kStrips>;
  }
}

template <class Dot>
void prepare_rows(int rows, RowList<const float> a, int64_t count, const float* scales,
                  float* const* to) {
  for (int i = 0; i < rows; ++i) {
    Dot::prepare(to[i], a.rows[i] + a.offset, count, scales ? 1 / scales[i] : 1);
  }
}

template <class Dot, int... kIndex>
constexpr auto make_tiles(std::integer_sequence<int, kIndex...>) {
  Tiles<typename Dot::Scalar> tiles{
      {tile_kernel<Dot, kIndex>()...}, {}, kTallestTile<Dot>, Dot::kPasses, Dot::kSlab, 1, nullptr};
  for (int rows = 1; rows <= kTileRows; ++rows) tiles.widest[rows - 1] = widest_tile<Dot>(rows);
  if constexpr (Dot::kFormat != kFormatOf<typename Dot::Scalar>) tiles.prepare = prepare_rows<Dot>;
  return tiles;
}

template <class Dot>
constexpr auto kTiles = make_tiles<Dot>(std::make_integer_sequence<int, kTileRows * kTileStrips>{});

}  // namespace torch_ext::cpu
