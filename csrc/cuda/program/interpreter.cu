// The one kernel that runs a step program's commands: before, in and after the time loop, for one
// step or for all. So backward forms a value again with the very bits that forward had.
#include "cuda/program/lane.h"
#include "cuda/program/products.h"
#include "cuda/rows.h"

namespace torch_ext::cuda::interpreter {
namespace {

template <class T>
class Tile {
 public:
  TE_DEVICE explicit Tile(const Launch& launch)
      : launch_(launch),
        batch_(launch.sequences.batch),
        first_(first_sequence(launch.lanes)),
        rows_(lesser(tile_rows(launch.lanes), batch_.size - first_)),
        direction_(launch.sequences.backward ? -1 : 1) {}

  TE_DEVICE void run() {
    const int thread = blockIdx.x % blocks_per_tile(launch_.lanes) * kThreads + threadIdx.x;
    Lane<T> lane{launch_.sequences, thread % launch_.lanes, launch_.lanes, thread / launch_.lanes};
    const int64_t length = lane.row < rows_ ? safe_length(batch_, first_ + lane.row) : 0;
    const int turns = choose_steps();
    if (turns <= 0) return;

    load_tables();
    outer_transfers<false>();
    step_transfers<false>(0);
    bool is_next_cut = is_cut(first_ + lane.row, length, step_of(0));
    for (int turn = 0; turn < turns; ++turn) {
      wait_for_words();
      __syncthreads();
      if (turn > 0) {
        advance(turn);
        step_transfers<true>(turn - 1);
        __syncthreads();
      }
      const bool cut = is_next_cut;
      if (turn + 1 < turns) {
        step_transfers<false>(turn + 1);
        is_next_cut = is_cut(first_ + lane.row, length, step_of(turn + 1));
      }
      const int64_t step = step_of(turn);
      lane.frame = launch_.sequences.reverse ? length - 1 - step : step;
      run_step(lane, (step < length) * kRunsWhenLive | cut * kRunsAtCuts);
    }
    __syncthreads();
    step_transfers<true>(turns - 1);
    outer_transfers<true>();
  }

 private:
  TE_DEVICE Command* commands() const {
    return reinterpret_cast<Command*>(shared_memory<char>() + launch_.values);
  }
  TE_DEVICE const Transfer* transfers() const {
    return reinterpret_cast<const Transfer*>(commands() + launch_.tables.commands + 1);
  }
  TE_DEVICE int64_t step_of(int turn) const { return first_step_ + turn * direction_; }

  // Returns how many this block runs. It stops at its own longest length.
  TE_DEVICE int choose_steps() {
    int64_t longest = 0;
    TE_NO_UNROLL for (int row = 0; row < rows_; ++row) {
      longest = greater(longest, safe_length(batch_, first_ + row));
    }
    const unsigned count = launch_.steps.size(), share = (count + gridDim.y - 1) / gridDim.y;
    const int64_t begin = launch_.steps.begin + int64_t(blockIdx.y) * share;
    const int64_t end = lesser(lesser(begin + share, launch_.steps.end), longest);
    first_step_ = direction_ > 0 ? begin : end - 1;
    return greater(0, end - begin);
  }

  TE_DEVICE bool is_cut(int64_t sequence, int64_t length, int64_t step) const {
    const Sequences& all = launch_.sequences;
    if (!all.reset.data || step >= length || (all.reverse && step == 0)) return false;
    return *batch_.at(all.reset, sequence, all.reverse ? length - step : step);
  }

  // The tile's first row in a buffer.
  TE_DEVICE int64_t first_row(Rows rows, int turn) const {
    if (rows == Rows::kInTwoTiles) return turn % 2 * tile_rows(launch_.lanes);
    if (rows == Rows::kOne || rows == Rows::kInTile) return 0;
    const int64_t line = rows == Rows::kBySequence ? 0
                         : rows == Rows::kByPart   ? blockIdx.y
                         : rows == Rows::kInRecord ? step_of(turn)
                                                   : step_of(turn) - launch_.window_begin;
    return line * batch_.size + first_;
  }

  template <class Body>
  TE_DEVICE void each_vector(const Body& body) const {
    TE_NO_UNROLL for (int index = threadIdx.x; index < 4 * launch_.tables.commands;
                      index += kThreads) {
      Command& command = commands()[index / 4];
      body(command.vectors[index % 4], command.rows[index % 4]);
    }
  }

  // In shared memory, the commands point at this tile's rows of the present step.
  TE_DEVICE void load_tables() const {
    const int count = launch_.tables.bytes() / sizeof(uint4);
    for (int i = threadIdx.x; i < count; i += kThreads) {
      reinterpret_cast<uint4*>(commands())[i] = launch_.tables.data[i];
    }
    __syncthreads();
    each_vector([&](Vector& vector, Rows rows) {
      if (rows >= Rows::kInTile) {
        vector.data = shared_memory<char>() + reinterpret_cast<std::uintptr_t>(vector.data);
      }
      vector.data += first_row(rows, 0) * vector.row_stride * int64_t(sizeof(T));
    });
  }

  TE_DEVICE void advance(int turn) const {
    const int64_t in_tiles = (turn % 2 ? 1 : -1) * tile_rows(launch_.lanes);
    each_vector([&](Vector& vector, Rows rows) {
      const bool by_step = rows == Rows::kInWindow || rows == Rows::kInRecord;
      const int64_t moved = by_step                     ? direction_ * batch_.size
                            : rows == Rows::kInTwoTiles ? in_tiles
                                                        : 0;
      vector.data += moved * vector.row_stride * int64_t(sizeof(T));
    });
  }

  // `threads` share the copy, and this is number `thread` of them.
  template <bool kStores>
  TE_DEVICE void copy(const Transfer& transfer, int turn, int thread, int threads) const {
    const Transfer own = transfer;
    if (own.stores != kStores) return;
    unsigned* global = own.global + first_row(own.rows, turn) * own.global_stride;
    unsigned* shared = reinterpret_cast<unsigned*>(shared_memory<char>() + own.shared_offset) +
                       first_row(Rows::kInTwoTiles, turn) * own.shared_stride;
    TE_NO_UNROLL for (int row = own.rows == Rows::kOne ? 1 : rows_; row > 0; --row) {
      TE_NO_UNROLL for (int i = thread; i < own.count; i += threads) {
        if constexpr (kStores) {
          global[i] = shared[i];
        } else {
          load_word(shared + i, global + i);
        }
      }
      global += own.global_stride;
      shared += own.shared_stride;
    }
  }

  template <bool kStores>
  TE_DEVICE void outer_transfers() const {
    TE_NO_UNROLL for (int index = 0; index < launch_.tables.outer_transfers; ++index) {
      copy<kStores>(transfers()[index], 0, threadIdx.x, kThreads);
    }
  }

  template <bool kStores>
  TE_DEVICE void step_transfers(int turn) const {
    const Transfer* own = transfers() + launch_.tables.outer_transfers;
    TE_NO_UNROLL for (int index = threadIdx.x / kWarp; index < launch_.tables.step_transfers;
                      index += kWarps) {
      copy<kStores>(own[index], turn, threadIdx.x % kWarp, kWarp);
    }
  }

  static TE_DEVICE void load_word(unsigned* to, const unsigned* from) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
    copy_async(to, from, sizeof *from);
#else
    *to = *from;
#endif
  }

  static TE_DEVICE void wait_for_words() {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
    commit_copies();
    wait_for_copies<0>();
#endif
  }

  // What a narrow map needs, which is read while the command before it waits for its operands.
  struct Fetched {
    CommandHead head;
    unsigned offsets[4];  // in shared memory
  };

  static TE_DEVICE unsigned low_bits(const char* address) {
    return reinterpret_cast<std::uintptr_t>(address);
  }

  static TE_DEVICE Fetched fetch(const Command& command, const Lane<T>& lane) {
    Fetched own{command};
    const unsigned row = lane.row * sizeof(T), index = lane.index * sizeof(T);
    unroll<4>([&](auto v) {
      const Vector vector = command.vectors[v];
      own.offsets[v] = low_bits(vector.data) - low_bits(shared_memory<char>()) +
                       row * vector.row_stride + index * vector.inner_stride;
    });
    return own;
  }

  // `runs` has the flags of the commands that this lane's sequence takes part in.
  TE_DEVICE void run_step(const Lane<T>& lane, unsigned runs) const {
    const auto at = [](unsigned offset) -> T& {
      return *reinterpret_cast<T*>(shared_memory<char>() + offset);
    };
    const Command* command = commands();
    Fetched next = fetch(*command, lane);
    for (int left = launch_.tables.commands; left > 0; --left, ++command) {
      const Fetched now = next;
      const CommandHead& head = now.head;
      if (head.flags & kWaits) __syncthreads();
      if (!kIsLean<T> && (head.flags & kNarrow)) {
        const bool is_active = (head.flags & runs) && lane.index < head.count;
        T x[3][1];
        unroll<3>([&](auto v) { x[v][0] = is_active ? at(now.offsets[v]) : 0; });
        next = fetch(command[1], lane);
        if (head.flags & kCheap) {
          x[0][0] = cheap_map(head.op, x[0][0], x[1][0], x[2][0]);
        } else if (is_active) {
          apply_map(head.op, x);
        }
        if (is_active) at(now.offsets[kResult]) = x[0][0];
        continue;
      }
      if (head.op == Op::kProduct) {
        for (int o = 0; o < command->outer; ++o) {
          TileProduct<T>{*command, o, rows_}(launch_.sequences.operand);
        }
      } else if (head.flags & runs) {
        lane.run(*command);
      }
      next = fetch(command[1], lane);
    }
  }

  const Launch& launch_;
  const Batch& batch_;
  const int64_t first_;  // sequence
  const int rows_, direction_;
  int64_t first_step_;
};

template <class T>
struct Interpreter {
  Launch launch;

  TE_DEVICE void operator()() const { Tile<T>(launch).run(); }
};

}  // namespace
}  // namespace torch_ext::cuda::interpreter

// Outside the time loop, a second block hides the first one's waits. On sm_80 the kernel would
// spill to make room for it.
#if __CUDA_ARCH__ == 900
template <>
constexpr int torch_ext::cuda::kResidentBlocks<torch_ext::cuda::interpreter::Interpreter<float>> =
    2;
#endif

namespace torch_ext::cuda::interpreter {

void interpret(const Launch& own, int parts) {
  const int64_t tiles = ceil_div(own.sequences.batch.size, tile_rows(own.lanes));
  const auto run = [&](const auto& kernel) {
    launch(tiles * blocks_per_tile(own.lanes), parts, own.values + own.tables.bytes(), kernel);
  };
  own.sequences.operand == Format::kFloat64 ? run(Interpreter<double>{own})
                                            : run(Interpreter<float>{own});
}

bool interprets_on_tensor_cores() { return occupancy<Interpreter<float>>().architecture >= 80; }

}  // namespace torch_ext::cuda::interpreter
