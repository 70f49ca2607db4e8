#include "cuda/resident/layout.h"

namespace torch_ext::cuda::resident {
namespace {

// Everything but the number of groups.
Layout lay_out(const Recurrence<float>& call, Build build, int tiles) {
  const Plan& plan = call.plan;
  Layout layout{call.precision.operand, tiles, tiles * kTile, kWarps / tiles};
  layout.sequences = lesser(kColumns, kThreads / layout.units);
  layout.jobs_per_direction = ceil_div(call.batch.size, layout.sequences);
  int widest = 0;
  for (const Product& product : plan.stages) {
    const int depth = build.backward ? product.width() : product.depth;
    StageLayout shape{build.backward ? product.depth : product.block,
                      build.backward ? 1 : product.blocks};
    shape.chunks = ceil_div(depth * bytes_of(layout.operand), kChunkBytes * layout.parts);
    shape.first_slot = layout.slots;
    shape.mail = layout.mailbox_bytes;
    // An odd number of chunks puts neighbouring sequences in different banks.
    shape.mail_stride = (shape.chunks * layout.parts | 1) * kChunkBytes;
    layout.stages.add(shape);
    layout.slots += shape.chunks * shape.gates;
    layout.mailbox_bytes += layout.sequences * shape.mail_stride;
    widest = greater(widest, greater(product.block, product.depth));
  }
  layout.blocks = ceil_div(widest, layout.units);
  layout.register_slots =
      lesser(layout.stages[0].chunks, build.register_chunks) * layout.stages[0].gates;
  if (plan.needs_whole_rows()) {
    layout.table_bytes = layout.sequences * layout.segments() * kMaxStatistics * 2 * sizeof(float);
  }
  const int partials = layout.parts * layout.sequences * partial_stride(layout.units, build.gates);
  layout.rows = (layout.slots - layout.register_slots) * kSlotBytes;
  layout.partials = layout.rows + layout.sequences * sizeof(Rows);
  layout.vectors =
      layout.partials + partials * (build.gates > 1 ? sizeof(Partial<4>) : sizeof(Partial<1>));
  layout.post = layout.vectors + layout.units * build.vector_stride * sizeof(float);
  layout.shared_bytes = layout.post + (layout.alone() ? layout.post_bytes() : 0);
  return layout;
}

// A rough model, from trials of the same instructions on an H200. A step is mostly waiting.
double step_microseconds(const Plan& plan, const Layout& layout) {
  const int exchanges = layout.stages.size + (plan.needs_whole_rows() ? 1 : 0);
  return exchanges * (layout.alone() ? 0.7 : 1.8) +
         layout.slots * (layout.operand == Format::kFloat32 ? 0.075 : 0.03) +
         (layout.slots - layout.register_slots) * 0.04;
}

// Each thread writes one word of the slots, of the vectors, or of the zeroed rest.
struct Pack {
  Loop<float> loop;
  Build build;
  Layout layout;
  int64_t slot_words, vector_words;
  unsigned* memory;

  TE_DEVICE void operator()(int64_t, int64_t word) const {
    memory[word] = word < slot_words                  ? slot_word(word)
                   : word < slot_words + vector_words ? vector_word(word - slot_words)
                                                      : 0;
  }

 private:
  // Takes the lowest digit off a number in mixed radix.
  static TE_DEVICE int digit(int& number, int base) {
    const int lowest = number % base;
    number /= base;
    return lowest;
  }

  TE_DEVICE unsigned slot_word(int index) const {
    const int lower = digit(index, 2), word = digit(index, 2), q = digit(index, 4),
              g = digit(index, 8);
    const int tile = digit(index, layout.tiles), part = digit(index, layout.parts);
    const int fragment = digit(index, 2), slot = digit(index, layout.slots);
    const int block = digit(index, layout.blocks), direction = index;
    int stage = layout.stages.size - 1;
    while (slot < layout.stages[stage].first_slot) --stage;
    const StageLayout& shape = layout.stages[stage];
    int chunk = slot - shape.first_slot;
    const int gate = digit(chunk, shape.gates),
              unit = block * layout.units + tile * kTile + 8 * lower + g;
    if (unit >= shape.rows) return 0;

    const Matrix stored = loop.weight(direction, loop.call.plan.stages[stage]);
    const Matrix weight = build.backward ? stored.transposed() : stored;
    const int64_t row = (gate * shape.rows + unit) * weight.row_stride;
    const int per_word = 4 / bytes_of(layout.operand);
    const int first =
        (((chunk * layout.parts + part) * 4 + q) * 4 + 2 * fragment + word) * per_word;
    unsigned bits = 0;
    for (int i = 0; i < per_word && first + i < weight.columns; ++i) {
      const float x =
          load_as<float>(weight.data, row + (first + i) * weight.column_stride, weight.format);
      bits |= operand_bits(x, layout.operand) << 16 * i;
    }
    return bits;
  }

  TE_DEVICE unsigned vector_word(int index) const {
    int slot = digit(index, build.vector_stride);
    const int block = digit(slot, build.vector_gates);
    const int unit = digit(index, layout.blocks * layout.units), direction = index;
    if (slot >= kMaxSlots) return 0;
    const VectorShape shape = loop.call.plan.vectors[slot];
    if (block >= shape.blocks || unit >= shape.block) return 0;
    return __float_as_uint(load_as<float>(loop.call.weights[direction][slot],
                                          block * shape.block + unit, loop.call.precision.stored));
  }
};

}  // namespace

std::optional<Choice> choose_layout(const Recurrence<float>& call, Build build,
                                    int (*capacity)(int64_t)) {
  constexpr int kWidest = 1 << 14;  // far past what fits any device, and keeps sizes in 32 bits
  if (call.plan.widest_state > kWidest || call.batch.steps > INT32_MAX / 2) return {};
  std::optional<Choice> best;
  for (int tiles = 1; tiles <= kWarps; tiles *= 2) {
    Layout layout = lay_out(call, build, tiles);
    const int64_t jobs = call.directions * layout.jobs_per_direction;
    layout.groups = lesser(greater(1, jobs), capacity(layout.shared_bytes) / layout.blocks);
    if (layout.groups == 0) continue;
    if (!layout.alone() && !device_attribute(cudaDevAttrCooperativeLaunch)) continue;
    const double time = ceil_div(jobs, layout.groups) * step_microseconds(call.plan, layout);
    if (!best || time < best->microseconds) best = {layout, time};
    if (layout.alone()) break;
  }
  return best;
}

runtime::Buffer<char> pack(const Loop<float>& loop, Build build, const Layout& layout,
                           Packed& packed) {
  const int64_t blocks = loop.call.directions * layout.blocks;
  const int64_t slot_bytes = blocks * layout.slots * kSlotBytes;
  const int64_t vector_bytes = blocks * layout.units * build.vector_stride * sizeof(float);
  const int64_t post_bytes =
      layout.alone() ? 0 : layout.groups * (kCounterBytes + layout.post_bytes());
  const int64_t bytes = slot_bytes + vector_bytes + post_bytes;
  const runtime::Buffer<char> memory(bytes);
  packed = {reinterpret_cast<const uint4*>(memory.data()),
            reinterpret_cast<const float*>(memory.data() + slot_bytes),
            memory.data() + slot_bytes + vector_bytes};
  each_cell(1, bytes / 4,
            Pack{loop, build, layout, slot_bytes / 4, vector_bytes / 4,
                 reinterpret_cast<unsigned*>(memory.data())});
  return memory;
}

}  // namespace torch_ext::cuda::resident
