#include "cpu/gemm.h"

#include "cpu/amx.h"
#include "cpu/processor.h"
#include "cpu/tile.h"

namespace torch_ext::cpu {
namespace {

constexpr int64_t kCachedBytes = 384 << 10;  // a larger B does not stay in a core's own cache
constexpr int64_t kPanelBytes = 64 << 10, kPreparedBytes = 72 << 10;  // both are on the stack

// The tiles of vectors.
const Tiles<float>& narrow_tiles(Format format, [[maybe_unused]] int rows, bool packed_rows) {
  if (format == Format::kBFloat16) {
    if constexpr (kMayHaveBfloat16Dot) {
      if (kFeatures.fast_bfloat16_dot || packed_rows) return kTiles<Bfloat16Dot>;
    }
    return kTiles<WidenedBfloat16Dot>;
  }
  if constexpr (kMayHaveInt8Dot) {
    if (kFeatures.int8_dot) return kTiles<Int8Dot>;
  }
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (rows <= SignMovingInt8Dot::kMostRows) return kTiles<SignMovingInt8Dot>;
#endif
  return kTiles<WidenedInt8Dot>;
}

bool is_narrow(Format format) { return format == Format::kBFloat16 || format == Format::kInt8; }

// For each row and each vector of B. A core multiplies two vectors in a cycle.
double vector_cycles(Format format) {
  if (!is_narrow(format)) return 0.5;
  const bool has_dot = format == Format::kInt8 ? kFeatures.int8_dot : kFeatures.fast_bfloat16_dot;
  return has_dot ? 0.5 : format == Format::kInt8 ? 1.25 : 1.1;
}

bool takes_amx(Format format, int64_t rows, int64_t depth, int64_t strips) {
  if (!kFeatures.amx || !is_narrow(format) || rows < 2) return false;  // it needs their distance
  const int64_t words = words_of(format, depth);
  const double on_vectors = rows * (words * vector_cycles(format) + 1);
  return amx::strip_cycles(rows, words, strips) < on_vectors && may_use_amx();
}

// Cuts `count` into the fewest pieces of at most `limit`, evenly, since thin tiles run slowly.
// They are whole multiples of `grain`, so the last one may reach beyond the end.
struct EvenPieces {
  int pieces = 1, small, large_pieces = 0, grain;
  EvenPieces(unsigned count, unsigned limit, unsigned grain = 1) : small(count), grain(grain) {
    if (count + grain - 1 <= limit) return;  // a division is slow beside a short product
    count = (count + grain - 1) / grain;
    pieces = (count + limit / grain - 1) / (limit / grain);
    small = count / pieces * grain;
    large_pieces = count % pieces;
  }
  int size(int piece) const { return small + (piece < large_pieces) * grain; }
  int start(int piece) const { return small * piece + lesser(piece, large_pieces) * grain; }
};

// Fills in `panel` for one after another. panel_strips(first strip, width) gives its strips.
template <class T, class PanelStrips>
TE_INLINE void each_panel(const Tiles<T>& tiles, int rows, Panel<T>& panel, const Operand<T>& b,
                          GemmOptions<T>& options, int widest, const PanelStrips& panel_strips) {
  const RowList<const T> a = panel.a;
  const RowList<T> c = panel.c;
  const float* const scales = panel.row_scales;
  const auto entry = [](int height) TE_LAMBDA { return lesser(height, kTileRows) - 1; };
  const int strips = b.count();
  const EvenPieces heights(rows, tiles.tallest);
  const EvenPieces widths(strips, lesser(widest, tiles.widest[entry(heights.size(0))]));
  const bool streams = b.step && strips * b.words() * kVectorBytes > kCachedBytes;
  const bool fetches = streams || options.upcoming.size > 0;
  const T* ahead[kRowBlock];
  const auto run_bands = [&](int first, int count, int width) TE_LAMBDA {
    const int row = heights.start(first), height = heights.size(first);
    panel.rows = count * height;
    panel.a.rows = a.rows + row;
    panel.c.rows = c.rows + row;
    panel.row_scales = scales ? scales + row : nullptr;
    panel.ahead = fetches ? ahead + first : nullptr;
    tiles.kernels[entry(height)][width - 1](panel);
  };
  for (int i = 0; i < widths.pieces; ++i) {
    const int index = options.backwards ? widths.pieces - 1 - i : i;
    const int first = widths.start(index), width = widths.size(index);
    panel.strips = panel_strips(first, width);
    panel.whole_strips = first + width <= b.whole_strips;
    for (int band = 0; fetches && band < heights.pieces; ++band) {
      // While a panel is in use its bands fetch the next one, a strip each.
      const int next = options.backwards ? first - 1 - band : first + width + band;
      ahead[band] = streams && band < width && 0 <= next && next < strips
                        ? b.strips[next].data + panel.b_offset
                        : options.upcoming.take(panel.words * panel.b_step);
    }
    if (heights.large_pieces) run_bands(0, heights.large_pieces, width);
    run_bands(heights.large_pieces, heights.pieces - heights.large_pieces, width);
  }
  panel.c = c;
  panel.row_scales = scales;
}

// Adds the product over the `values` of the depth, for which panel.a is ready.
template <class T>
__attribute__((noinline)) void pack_panels(const Tiles<T>& tiles, int rows, Panel<T> panel,
                                           const Operand<T>& b, GemmOptions<T>& options,
                                           Range values) {
  alignas(64) T memory[kPanelBytes / sizeof(T) + kTileStrips * 2 * kLine<T>];
  Strip<T> strips[kTileStrips];
  const int64_t size = Operand<T>::strip_size(panel.words);
  panel.b_offset = 0;
  panel.b_step = kLanes<T>;
  const int widest = kPanelBytes / (panel.words * kVectorBytes);
  each_panel(tiles, rows, panel, b, options, widest, [&](int first, int width) {
    for (int j = 0; j < width; ++j) {
      strips[j] = b.strips[first + j];
      b.pack_strip(strips[j], values, memory + j * size);
      strips[j].data = memory + j * size;
    }
    return strips;
  });
}

// Long sums are cut into slabs, so that a panel's part of B stays in cache; this also shortens the
// chains of roundings. ready(words, values) gives the rows of A for a slab.
template <class T, class Ready>
TE_INLINE void each_slab(const Tiles<T>& tiles, int rows, const Operand<T>& b, RowList<T> c,
                         GemmOptions<T> options, const float* scales, const Ready& ready) {
  const int per_word = values_per_word(b.format), words = b.words();
  constexpr int kPanelSlab = kPanelBytes / (4 * 64), kScatteredSlab = 16;
  const int longest = b.scattered ? kScatteredSlab : b.step ? tiles.slab : kPanelSlab;
  const EvenPieces slabs(words, longest, tiles.grain);
  Panel<T> panel;
  panel.c = c;
  panel.a_step = options.word_step ? options.word_step : tiles.passes;
  panel.b_step = b.step;
  panel.row_scales = scales;
  panel.b_scales = int64_t(words) * b.step;
  for (int slab = 0; slab < slabs.pieces; ++slab) {
    const int64_t first = slabs.start(slab);
    panel.words = lesser(words - first, slabs.size(slab));
    panel.b_offset = first * b.step;
    panel.accumulate = options.accumulate || slab > 0;
    const Range values{first * per_word, lesser(b.depth, (first + panel.words) * per_word)};
    panel.a = ready(first, values);
    if (b.step) {
      each_panel(tiles, rows, panel, b, options, kTileStrips,
                 [&](int strip, int) TE_LAMBDA { return &b.strips[strip]; });
    } else {
      pack_panels(tiles, rows, panel, b, options, values);
    }
  }
}

// tiles.prepare, for the rows times an int8 weight's column scales.
__attribute__((noinline)) void prepare_scaled(const Tiles<float>& tiles, int rows,
                                              RowList<const float> a, int64_t count,
                                              const float* column_scales, const float* row_scales,
                                              float* const* to) {
  alignas(64) float memory[Int8Dot::kSlab * values_per_word(Format::kInt8)];
  const float* const row = memory;
  for (int i = 0; i < rows; ++i) {
    each_vector<float>({0, count}, [&](auto at) TE_LAMBDA {
      store(memory + at.index, at.load(a.rows[i] + a.offset) * at.load(column_scales));
    });
    tiles.prepare(1, {&row}, count, row_scales + i, to + i);
  }
}

__attribute__((noinline)) void multiply_narrow(const Tiles<float>& tiles, int rows,
                                               RowList<const float> a, const Operand<float>& b,
                                               RowList<float> c,
                                               const GemmOptions<float>& options) {
  alignas(64) float memory[kPreparedBytes / sizeof(float)];
  float* prepared[kRowBlock];
  float scales[kRowBlock];
  const int64_t words = lesser(b.words(), tiles.slab) * tiles.passes;
  const int stride = (ceil_div(words, kLine<float>) | 1) * kLine<float>;
  // Packed rows go a whole strip at a time.
  const EvenPieces groups(rows, unsigned(std::size(memory)) / stride,
                          options.word_step ? kLanes<float> : 1);
  const float* const scaled = b.format == Format::kInt8 ? scales : nullptr;
  for (int i = 0; i < groups.size(0); ++i) prepared[i] = memory + i * stride;
  for (int group = 0; group < groups.pieces; ++group) {
    const int count = lesser(groups.size(group), rows - groups.start(group));
    if (scaled) int8_scales(count, a.rows, a.offset, b.depth, b.column_scales, scales);
    each_slab(tiles, count, b, c, options, scaled, [&](int64_t first, Range values) {
      const RowList<const float> slab{a.rows, a.offset + values.begin};
      if (options.word_step) {
        amx::transpose_packed_rows(count, {a.rows, a.offset + first * kLanes<float>},
                                   words_of(b.format, values.size()), prepared);
      } else if (b.column_scales) {
        prepare_scaled(tiles, count, slab, values.size(), b.column_scales + values.begin, scales,
                       prepared);
      } else {
        tiles.prepare(count, slab, values.size(), scaled, prepared);
      }
      return RowList<const float>{prepared};
    });
    a.rows += count;
    c.rows += count;
  }
}

// Dot products of one vector with `count` consecutive rows of a weight.
template <class T, class Stored>
TE_INLINE Vec<T> dot_rows(const T* vector, const Stored* weight, const Operand<T>& b, int count) {
  constexpr int kGroup = kLanes<T> < 4 ? kLanes<T> : 4;  // few streams suit the prefetcher
  const int64_t depth = b.depth, stride = b.row_stride;
  Vec<T> sums[kLanes<T>] = {};
  TE_UNROLL for (int first = 0; first < kLanes<T>; first += kGroup) {
    each_vector<T>({0, depth}, [&](auto at) TE_LAMBDA {
      const Vec<T> value = at.load(vector);
      TE_UNROLL for (int i = first; i < first + kGroup; ++i) {
        if (i < count) sums[i] += value * load_first(weight + i * stride + at.index, at.count);
      }
    });
  }
  return fold_each<T>(sums, kPlus);
}

template <class T>
void multiply_in_place(int rows, RowList<const T> a, const Operand<T>& b, RowList<T> c,
                       bool accumulate) {
  for (const Strip<T>& strip : b.strips) {
    b.with_row(strip.column, [&](const auto* weight) TE_LAMBDA {
      for (int i = 0; i < rows; ++i) {
        const T* vector = a.rows[i] + a.offset;
        T* out = c.rows[i] + c.offset + strip.column;
        const Vec<T> sums = strip.lanes.whole() ? dot_rows(vector, weight, b, kLanes<T>)
                                                : dot_rows(vector, weight, b, strip.lanes.end);
        strip.lanes.store(out, accumulate ? strip.lanes.load(out) + sums : sums);
      }
    });
  }
}

}  // namespace

double cycles_per_vector(Format format, int64_t rows, int64_t depth, int64_t strips) {
  if (!takes_amx(format, rows, depth, strips)) return vector_cycles(format);
  const int64_t words = words_of(format, depth);
  return amx::strip_cycles(rows, words, strips) / (rows * words);
}

template <class T>
void multiply(int rows, RowList<const T> a, const Operand<T>& b, RowList<T> c,
              GemmOptions<T> options) {
  if (rows == 0 || b.count() == 0) return;
  if (b.depth == 0 || (!b.step && rows < kRowsWorthPacking)) {
    return multiply_in_place(rows, a, b, c, options.accumulate);
  }
  const Tiles<T>* tiles = &kTiles<PlainDot<T>>;
  if constexpr (sizeof(T) == 4) {
    if (b.format != Format::kFloat32) {
#if defined(__AVX512F__)
      if (takes_amx(b.format, rows, b.depth, b.count())) {
        const amx::Configuration configuration(rows);
        return multiply_narrow(b.format == Format::kInt8 ? amx::kInt8Tiles : amx::kBfloat16Tiles,
                               rows, a, b, c, options);
      }
#endif
      tiles = &narrow_tiles(b.format, rows, options.word_step);
      if (!options.word_step) return multiply_narrow(*tiles, rows, a, b, c, options);
    }
  }
  each_slab(*tiles, rows, b, c, options, nullptr, [&](int64_t first, Range) {
    return RowList<const T>{a.rows, a.offset + first * greater(1, options.word_step)};
  });
}

template void multiply(int, RowList<const float>, const Operand<float>&, RowList<float>,
                       GemmOptions<float>);
template void multiply(int, RowList<const double>, const Operand<double>&, RowList<double>,
                       GemmOptions<double>);

}  // namespace torch_ext::cpu
