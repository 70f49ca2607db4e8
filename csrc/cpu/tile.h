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

// Some bands of rows, all of one height, by a few strips.
template <class T>
struct Panel {
  RowList<const T> a;
  const Strip<T>* strips;
  RowList<T> c;
  int rows;
  int64_t a_step, b_step;
  int64_t b_offset, words;  // the part of the depth to cover
  const T* const* ahead;    // what each band prefetches at the pace of one strip; may be null
  bool whole_strips, accumulate;
  // For int8.
  const float* row_scales;
  int64_t b_scales;  // where each strip has its scales, and after them its sums
};

// The sums of a tile with a strip that is only partly wanted.
template <class T>
TE_RARE void write_lanes(const Panel<T>& panel, int first, int rows, int strips,
                         const Vec<T>* sums) {
  for (int j = 0; j < strips; ++j) {
    const Strip<T> strip = panel.strips[j];
    const auto write = [&](auto lanes) TE_LAMBDA {
      for (int i = 0; i < rows; ++i) {
        T* c = panel.c.rows[first + i] + panel.c.offset + strip.column;
        const Vec<T> sum = sums[i * strips + j];
        lanes.store(c, panel.accumulate ? lanes.load(c) + sum : sum);
      }
    };
    strip.lanes.whole() ? write(At<T, true>{0}) : write(strip.lanes);
  }
}

// With a short depth, what comes before and after a tile's loop takes as long as the loop does.
template <class Dot, int kRows, int kStrips, class T = typename Dot::Scalar>
class Tile {
 public:
  TE_INLINE Tile(const Panel<T>& panel, int first_row) : panel_(panel), first_(first_row) {}

  TE_INLINE void multiply(const T* ahead) const {
    constexpr int64_t kWordsWorthPrefetching = 24;
    if (kRows > 2 && panel_.words >= kWordsWorthPrefetching) {
      each_result([](int, int, T* c) TE_LAMBDA { __builtin_prefetch(c, 1); });
    }
    Totals totals = {};
    if constexpr (Dot::kFormat == Format::kInt8) take_back_offset(totals);
    add_products(totals, ahead);
    write(totals);
  }

 private:
  using Totals = typename Dot::Sum[kRows][kStrips];

  // Calls body(row, strip, address).
  template <class Body>
  TE_INLINE void each_result(const Body& body) const {
    int64_t columns[kStrips];  // in bytes
    TE_UNROLL for (int j = 0; j < kStrips; ++j) {
      columns[j] = opaque((panel_.strips[j].column + panel_.c.offset) * sizeof(T));
    }
    T* const* const rows = panel_.c.rows + first_;
    TE_UNROLL for (int i = 0; i < kRows; ++i) {
      char* const c = opaque((char*)rows[i]);
      TE_UNROLL for (int j = 0; j < kStrips; ++j) body(i, j, (T*)(c + columns[j]));
    }
  }

  // The first slab does so for them all.
  TE_INLINE void take_back_offset(Totals& totals) const {
    if (Dot::kOffset == 0 || panel_.b_offset != 0) return;
    TE_UNROLL for (int j = 0; j < kStrips; ++j) {
      const Words sums = (Words)load(panel_.strips[j].data + panel_.b_scales + panel_.b_step);
      TE_UNROLL for (int i = 0; i < kRows; ++i) totals[i][j] = sums * -std::uint32_t(Dot::kOffset);
    }
  }

  TE_INLINE void add_products(Totals& totals, const T* ahead) const {
    using Word = typename Dot::Word;
    constexpr bool kIsCrowded = kRows > 1 && (kRows + 1) * kStrips + 2 >= kRegisters;
    // To spare registers, the loop counts up to zero, and a large tile keeps its steps in memory.
    using Step = std::conditional_t<(kRows + kStrips > 8), volatile int64_t, int64_t>;
    const Step a_step = panel_.a_step, b_step = panel_.b_step;
    const int64_t end = panel_.words * panel_.b_step;
    const T *a[kRows], *b[kStrips];
    TE_UNROLL for (int i = 0; i < kRows; ++i) a[i] = panel_.a.rows[first_ + i];
    TE_UNROLL for (int j = 0; j < kStrips; ++j) {
      b[j] = opaque(panel_.strips[j].data + panel_.b_offset + end);
    }
    const auto fetched = ahead ? std::uintptr_t(ahead) + end * sizeof(T) : std::uintptr_t(b[0]);
    int64_t k = panel_.a.offset, line = -end;
    do {
      if (kRows > 2) __builtin_prefetch((const void*)(fetched + line * sizeof(T)), 0, 2);
      TE_UNROLL for (int pass = 0; pass < Dot::kPasses; ++pass) {
        Vec<T> b_line[kStrips];
        if (pass > 0) line = opaque(line);  // loading again is cheaper than keeping
        if (kRows > 1) {
          TE_UNROLL for (int j = 0; j < kStrips; ++j) {
            b_line[j] = Dot::unpack(load(b[j] + line), pass, kIsCrowded);
            if (kRows <= 3) pin(b_line[j]);  // or GCC loads it again for each row
          }
        }
        TE_UNROLL for (int i = 0; i < kRows; ++i) {
          Word word;
          std::memcpy(&word, a[i] + k + pass, sizeof word);
          const Vec<Word> words = word - Vec<Word>{};
          TE_UNROLL for (int j = 0; j < kStrips; ++j) {
            Dot::add(totals[i][j], words,
                     kRows > 1 ? b_line[j] : Dot::unpack(load(b[j] + line), pass, kIsCrowded));
          }
        }
      }
      k += a_step;
      line += b_step;
    } while (line != 0);
  }

  TE_INLINE void write(Totals& totals) const {
    Vec<T> sums[kRows][kStrips];
    TE_UNROLL for (int i = 0; i < kRows; ++i) {
      TE_UNROLL for (int j = 0; j < kStrips; ++j) {
        pin(totals[i][j]);
        if constexpr (Dot::kFormat == Format::kInt8) {
          sums[i][j] = __builtin_convertvector((Bits<float>)totals[i][j], Floats) *
                       load(panel_.strips[j].data + panel_.b_scales) *
                       (panel_.row_scales[first_ + i] / Dot::kGain);
        } else {
          sums[i][j] = totals[i][j];
        }
      }
    }
    if (!panel_.whole_strips) {
      Vec<T> copy[kRows * kStrips];
      TE_UNROLL for (int i = 0; i < kRows * kStrips; ++i) copy[i] = sums[i / kStrips][i % kStrips];
      return write_lanes(panel_, first_, kRows, kStrips, copy);
    }
    if (panel_.accumulate)
      each_result([&](int i, int j, T* c) TE_LAMBDA { sums[i][j] += load(c); });
    each_result([&](int i, int j, T* c) TE_LAMBDA { store(c, sums[i][j]); });
  }

  const Panel<T>& panel_;
  const int first_;
};

template <class Dot, int kRows, int kStrips, class T = typename Dot::Scalar>
TE_INLINE void multiply_tiles(const Panel<T>& panel) {
  for (int row = 0, band = 0; row < panel.rows; row += kRows, ++band) {
    const T* ahead = panel.ahead ? panel.ahead[band] : nullptr;
    Tile<Dot, kRows, kStrips>(panel, row).multiply(ahead);
  }
}

template <class Dot, int kRows, int kStrips>
TE_EXTENDED __attribute__((flatten)) void extended_tiles(const Panel<float>& panel) {
  multiply_tiles<Dot, kRows, kStrips>(panel);
}

// A dot's tiles, and what the loops around them need to know of it.
template <class T>
struct Tiles {
  using Kernel = void (*)(const Panel<T>&);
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
    return extended_tiles<Dot, kRows, kStrips>;
  } else {
    return multiply_tiles<Dot, kRows, kStrips>;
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
