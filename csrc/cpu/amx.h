// Products on Intel's matrix tiles. A tile register holds up to 16 lines of 64 bytes: 16 words of
// depth for each of some rows of A, 16 lines of one of B's strips as they are packed, or sums.
//
// Registers 0 to 3 hold the sums of two bands of rows by two strips, 4 and 5 hold A, 6 and 7 hold
// B. The instructions are in assembly, since GCC's intrinsics do not say that they touch memory.
#pragma once

#include "cpu/tile.h"

namespace torch_ext::cpu::amx {

constexpr int kLines = 16;

// Roughly, for one strip. Its lines come from the second cache once for each two bands, and the
// sums go through memory. The numbers fit a prototype's times on Emerald Rapids.
inline double strip_cycles(int64_t rows, int64_t words, int64_t strips) {
  constexpr double kTwoBandsCycles = 32, kSumCycles = 3, kConfigurationCycles = 200;
  return ceil_div(words, kLines) * ceil_div(rows, 2 * kLines) * kTwoBandsCycles +
         rows * kSumCycles + kConfigurationCycles / strips;
}

// Writes packed rows out one after another, padded to whole vectors, which is how AMX takes them.
inline void transpose_packed_rows(int rows, RowList<const float> a, int64_t words,
                                  float* const* to) {
  constexpr int kCount = kLanes<float>;
  for (int first = 0; first < rows; first += kCount) {
    const LaneRange<float> lanes{0, int(lesser(kCount, rows - first))};
    const float* const strip = a.rows[first] + a.offset;
    for (int64_t word = 0; word < words; word += kCount) {
      Floats square[kCount];
      TE_UNROLL for (int k = 0; k < kCount; ++k) {
        square[k] = word + k < words ? lanes.load(strip + (word + k) * kCount) : Floats{};
      }
      transpose<float>(square);
      TE_UNROLL for (int i = 0; i < kCount; ++i) {
        if (i < lanes.end) store(to[first + i] + word, square[i]);
      }
    }
  }
}

#if defined(__AVX512F__)

// Shapes the registers for one product. oneDNN loads its own shapes on the same threads, so ours
// do not last from one call to the next.
class Configuration {
 public:
  explicit Configuration(int rows) {
    struct alignas(64) {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t bytes[16] = {};
      std::uint8_t lines[16] = {};
    } shapes;
    for (int i = 0; i < 8; ++i) {
      shapes.bytes[i] = kVectorBytes;
      shapes.lines[i] = i < 6 ? lesser(rows, kLines) : kLines;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  ~Configuration() { asm volatile("tilerelease"); }
};

template <int kTile>
TE_INLINE void load_tile(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "n"(kTile) : "memory");
}

template <int kTile>
TE_INLINE void store_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(to), "r"(int64_t(kVectorBytes)), "n"(kTile)
               : "memory");
}

template <Format kFormat, int kBand, int kStrip>
TE_INLINE void add_product() {
  constexpr int kSums = 2 * kBand + kStrip, kA = 4 + kBand, kB = 6 + kStrip;
  if constexpr (kFormat == Format::kInt8) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kA), "n"(kB));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSums), "n"(kA), "n"(kB));
  }
}

// One or two strips by all the rows, which must lie evenly spaced and be padded to whole vectors.
template <Format kFormat, int kStrips>
class Multiplier {
 public:
  explicit Multiplier(const Panel<float>& panel)
      : panel_(panel), height_(lesser(panel.rows, kLines)), whole_words_(panel.words & -kLines) {
    // What lies beyond a strip is not zeros, and may not be ours to read.
    for (int j = 0; whole_words_ < panel.words && j < kStrips; ++j) {
      for (int64_t k = 0, word = whole_words_; k < kLines; ++k, ++word) {
        last_lines_[j][k] = word < panel.words ? load(line(j, word)) : Floats{};
      }
    }
  }

  void multiply() const {
    int row = 0;
    for (; panel_.rows - row > height_; row += 2 * height_) multiply_bands<2>(row);
    if (row < panel_.rows) multiply_bands<1>(row);
  }

 private:
  const float* line(int strip, int64_t word) const {
    return panel_.strips[strip].data + panel_.b_offset + word * panel_.b_step;
  }

  // The last band goes back over rows that are done, rather than beyond the end.
  int band_start(int row) const { return lesser(row, panel_.rows - height_); }

  template <int kBands>
  TE_INLINE void multiply_bands(int row) const {
    const auto each_sum = [](const auto& body) TE_LAMBDA {
      unroll<kBands>([&](auto i)
                         TE_LAMBDA { unroll<kStrips>([&](auto j) TE_LAMBDA { body(i, j); }); });
    };
    const int64_t a_stride = panel_.a.rows[1] - panel_.a.rows[0];
    const float* a[kBands];
    for (int i = 0; i < kBands; ++i) a[i] = panel_.a.rows[band_start(row + i * height_)];
    each_sum([](auto i, auto j) TE_LAMBDA {
      asm volatile("tilezero %%tmm%c0" : : "n"(2 * i + j));
    });
    for (int64_t word = 0; word < panel_.words; word += kLines) {
      const bool whole = word < whole_words_;
      // Each register is loaded as late as it can be, since a load waits for the last use.
      each_sum([&](auto i, auto j) TE_LAMBDA {
        constexpr int kBand = decltype(i)::value, kStrip = decltype(j)::value;
        if (kStrip == 0) load_tile<4 + kBand>(a[kBand] + word, a_stride);
        if (kBand == 0) {
          load_tile<6 + kStrip>(whole ? line(kStrip, word) : (const float*)last_lines_[kStrip],
                                whole ? panel_.b_step : kLines);
        }
        add_product<kFormat, kBand, kStrip>();
      });
    }
    Floats sums[kBands][kStrips][kLines];
    each_sum([&](auto i, auto j) TE_LAMBDA {
      store_tile<2 * decltype(i)::value + decltype(j)::value>(sums[i][j]);
    });
    each_sum([&](int i, int j)
                 TE_LAMBDA { write(row + i * height_, panel_.strips[j], sums[i][j]); });
  }

  __attribute__((noinline)) void write(int first, const Strip<float> strip,
                                       const Floats* sums) const {
    const Panel<float> panel = panel_;  // stores cannot alias a copy
    const int start = band_start(first), end = start + height_;
    for (int row = first; row < end; ++row) {
      Floats sum = sums[row - start];
      if constexpr (kFormat == Format::kInt8) {
        sum = __builtin_convertvector((Bits<float>)sum, Floats) *
              load(strip.data + panel.b_scales) * panel.row_scales[row];
      }
      float* c = panel.c.rows[row] + panel.c.offset + strip.column;
      strip.lanes.store(c, panel.accumulate ? strip.lanes.load(c) + sum : sum);
    }
  }

  const Panel<float>& panel_;
  const int height_;
  const int64_t whole_words_;
  Floats last_lines_[kStrips][kLines];
};

template <Format kFormat, int kStrips>
void multiply_panel(const Panel<float>& panel) {
  Multiplier<kFormat, kStrips>(panel).multiply();
}

template <class Dot>
constexpr Tiles<float> make_tiles() {
  constexpr int kSlab = 256;  // two strips then stay in the first cache
  Tiles<float> tiles{{}, {}, kRowBlock, 1, kSlab, kLines, prepare_rows<Dot>};
  for (int i = 0; i < kTileRows; ++i) {
    tiles.widest[i] = 2;
    tiles.kernels[i][0] = multiply_panel<Dot::kFormat, 1>;
    tiles.kernels[i][1] = multiply_panel<Dot::kFormat, 2>;
  }
  return tiles;
}

constexpr Tiles<float> kBfloat16Tiles = make_tiles<Bfloat16Dot>();
constexpr Tiles<float> kInt8Tiles = make_tiles<SignedBytes>();

#endif

}  // namespace torch_ext::cpu::amx
