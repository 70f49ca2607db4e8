#include "cuda/resident/layout.h"

namespace torch_ext::cuda::resident {
namespace {

// The words that a thread fetches for a step, at most.
int prefetched_words(const Plan& plan, Build build) {
  if (!build.backward) return __builtin_popcount(plan.summed) + plan.zones_out;
  return __builtin_popcount(plan.recorded) + plan.needs_whole_rows() * kMaxScalars +
         plan.zones_out + plan.outputs;
}

// Everything but the number of groups. `scope` is for groups of several blocks.
Layout lay_out(const Recurrence<float>& call, Build build, int tiles, int sequences, Scope scope) {
  const Plan& plan = call.plan;
  Layout layout{call.precision.operand, scope, tiles, sequences, 1, tiles * kTile};
  layout.jobs_per_direction = ceil_div(call.batch.size, sequences);
  const auto chunks_of = [&](int units) {
    return ceil_div(units * bytes_of(layout.operand), kChunkBytes);
  };
  for (const Product& product : plan.stages) {
    StageLayout stage{product.block, product.depth, product.blocks};
    if (build.backward) std::swap(stage.rows, stage.depth);
    layout.stages.add(stage);
    layout.blocks =
        greater(layout.blocks, ceil_div(greater(stage.rows, stage.depth), layout.units));
    while (layout.parts < lesser(kWarps / tiles, chunks_of(stage.depth))) layout.parts *= 2;
  }
  if (layout.blocks == 1) layout.scope = Scope::kBlock;
  for (int i = 0; i < layout.stages.size; ++i) {
    StageLayout& stage = layout.stages.items[i];
    stage.chunks = ceil_div(chunks_of(stage.depth), layout.parts);
    stage.first_slot = layout.slots;
    stage.operand = layout.buffer_bytes;
    // A cluster copies whole blocks of units. An odd stride puts neighbours in different banks.
    const int copied =
        layout.scope == Scope::kCluster ? chunks_of(layout.blocks * layout.units) : 0;
    stage.operand_stride =
        (greater(stage.chunks * layout.parts, copied) * build.operands() | 1) * kChunkBytes;
    layout.slots += stage.chunks * stage.gates;
    layout.buffer_bytes += sequences * stage.operand_stride;
  }
  layout.register_slots =
      lesser(layout.stages[0].chunks, build.register_chunks) * layout.stages[0].gates;
  if (plan.needs_whole_rows()) {
    layout.statistics_bytes = sequences * layout.segments() * kMaxStatistics * 2 * sizeof(float);
  }
  // The padding spreads a warp over the banks.
  layout.partial_stride = layout.units + (build.results() > 1 ? 1 : 4);
  layout.part_bytes = sequences * layout.partial_stride *
                      (build.results() > 1 ? sizeof(Partial<4>) : sizeof(Partial<1>));
  layout.prefetch_bytes = prefetched_words(plan, build) * kThreads * sizeof(unsigned);

  const auto reserve = [&](int64_t bytes) {
    return std::exchange(layout.shared_bytes, layout.shared_bytes + round_up(bytes, 16));
  };
  reserve((layout.slots - layout.register_slots) * kSlotBytes);
  layout.partials = reserve(layout.parts * layout.part_bytes);
  layout.exchange = reserve(layout.scope == Scope::kGrid ? 0 : layout.exchange_bytes());
  layout.barriers = reserve(2 * sizeof(std::uint64_t));
  layout.rows = reserve(sequences * kTableSteps * build.step_rows_bytes);
  layout.vectors = reserve(build.plain ? 0 : layout.units * build.vector_stride * sizeof(float));
  layout.prefetched = reserve(build.steps_ahead() * layout.prefetch_bytes);
  return layout;
}

// The groups that the device can run at once.
int capacity(const Layout& layout, const Occupancy& occupancy) {
  if (layout.shared_bytes > occupancy.shared) return 0;
  if (layout.scope == Scope::kBlock) return occupancy.blocks;
  if (layout.scope == Scope::kGrid) return occupancy.cooperating_blocks / layout.blocks;
  return layout.blocks <= kMaxCluster ? occupancy.clusters[layout.blocks] : 0;
}

// A rough model, from trials of the same instructions on an H200. A step is mostly waiting. The
// trials had no cluster, whose wait is a guess between the other two.
double step_microseconds(const Plan& plan, const Layout& layout) {
  constexpr double kWaits[] = {0.9, 1.2, 1.7};  // by Scope
  const int exchanges = layout.stages.size + (plan.needs_whole_rows() ? 1 : 0);
  const double products = layout.slots * (layout.operand == Format::kFloat32 ? 0.06 : 0.02) +
                          (layout.slots - layout.register_slots) * 0.04;
  const double cells = layout.units * layout.sequences * 4e-4;
  const double traffic = layout.scope == Scope::kBlock ? 0 : layout.buffer_bytes * 2e-5;
  return exchanges * kWaits[int(layout.scope)] + products + cells + traffic;
}

// Each thread writes 16 bytes of the slots, of the vectors, or of the zeroed rest.
struct Pack {
  Loop<float> loop;
  Build build;
  Layout layout;
  int64_t fragments, vector_pieces;
  uint4* memory;

  TE_DEVICE void operator()(int64_t, int64_t piece) const {
    unsigned words[4] = {};
    if (piece < fragments) {
      fragment(piece, words);
    } else if (piece < fragments + vector_pieces) {
      unroll<4>([&](auto i) { words[i] = vector_word(4 * (piece - fragments) + i); });
    }
    memory[piece] = {words[0], words[1], words[2], words[3]};
  }

 private:
  // Takes the lowest digit off a number in mixed radix.
  static TE_DEVICE int digit(int& number, int base) {
    const int lowest = number % base;
    number /= base;
    return lowest;
  }

  TE_DEVICE void fragment(int index, unsigned (&words)[4]) const {
    const int q = digit(index, 4), g = digit(index, 8);
    const int tile = digit(index, layout.tiles), part = digit(index, kWarps / layout.tiles);
    const int second = digit(index, 2), slot = digit(index, layout.slots);
    const int block = digit(index, layout.blocks), direction = index;
    int number = layout.stages.size - 1;
    while (slot < layout.stages[number].first_slot) --number;
    const StageLayout& stage = layout.stages[number];
    const Product& product = loop.call.plan.stages[number];
    int chunk = slot - stage.first_slot;
    const int64_t gate = digit(chunk, stage.gates);

    const Matrix weight = loop.weight(direction, product);
    const int per_word = 4 / bytes_of(layout.operand);
    const int first_word = ((part * stage.chunks + chunk) * 4 + q) * 4 + 2 * second;
    unroll<8>([&](auto i) {
      const int word = i / 2, half = i % 2, k = (first_word + word / 2) * per_word + half;
      const int unit = block * layout.units + tile * kTile + 8 * (word % 2) + g;
      if (half >= per_word || unit >= stage.rows || k >= stage.depth) return;
      const int64_t row = gate * product.block + (build.backward ? k : unit);
      const float x = load_as<float>(
          weight.data, row * weight.row_stride + (build.backward ? unit : k), weight.format);
      words[word] |= operand_bits(x, layout.operand) << 16 * half;
    });
  }

  TE_DEVICE unsigned vector_word(int index) const {
    int slot = digit(index, build.vector_stride);
    const int block = digit(slot, build.gates);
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
                                    const Occupancy& occupancy) {
  // Far past what fits any device. They keep sizes and the offsets of steps in 32 bits.
  constexpr int kWidest = 1 << 13, kLongest = INT32_MAX / 64;
  if (occupancy.architecture < 80 || greater(call.batch.steps, call.batch.size) > kLongest)
    return {};
  for (const Product& product : call.plan.stages) {
    if (greater(product.block, product.depth) > kWidest) return {};
  }
  std::optional<Choice> best;
  for (int tiles = 1; tiles <= kWarps; tiles *= 2) {
    for (int sequences = lesser(kColumns, kThreads / kTile / tiles); sequences; sequences /= 2) {
      for (const Scope scope : {Scope::kCluster, Scope::kGrid}) {
        if (scope == Scope::kCluster && !build.plain) continue;
        Layout layout = lay_out(call, build, tiles, sequences, scope);
        const int64_t jobs = greater(1, call.directions * layout.jobs_per_direction);
        layout.groups = lesser(jobs, capacity(layout, occupancy));
        if (layout.groups == 0) continue;
        const double time = ceil_div(jobs, layout.groups) * step_microseconds(call.plan, layout);
        if (!best || time < best->microseconds) best = {layout, time};
      }
    }
  }
  return best;
}

runtime::Buffer<char> pack(const Loop<float>& loop, Build build, const Layout& layout,
                           Packed& packed) {
  const int64_t blocks = loop.call.directions * layout.blocks;
  const int64_t slot_bytes = blocks * layout.slots * kSlotBytes;
  const int64_t vector_bytes = blocks * layout.units * build.vector_stride * sizeof(float);
  const int64_t exchange_bytes =
      layout.scope == Scope::kGrid ? layout.groups * (kCounterBytes + layout.exchange_bytes()) : 0;
  const int64_t bytes = slot_bytes + vector_bytes + exchange_bytes;
  const runtime::Buffer<char> memory(bytes);
  packed = {reinterpret_cast<const uint4*>(memory.data()),
            reinterpret_cast<const float*>(memory.data() + slot_bytes),
            memory.data() + slot_bytes + vector_bytes};
  each_cell(1, bytes / 16,
            Pack{loop, build, layout, slot_bytes / 16, vector_bytes / 16,
                 reinterpret_cast<uint4*>(memory.data())});
  return memory;
}

}  // namespace torch_ext::cuda::resident
