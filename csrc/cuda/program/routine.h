// Turns some tasks into the interpreter's tables, and launches it.
#pragma once

#include <tuple>

#include "cuda/program/maps.h"
#include "cuda/program/products.h"
#include "cuda/program/tasks.h"

namespace torch_ext::cuda::interpreter {

// Runs some work on the rows of `steps`, which lie in the window that begins at `window_begin`.
using Stage = std::function<void(Range steps, int64_t window_begin)>;

// How the tasks are to run. shapes.h chooses.
struct RoutineShape {
  int lanes;
  int64_t parts;   // the most rows in the grid
  int64_t shared;  // the most bytes for a block
  bool repeats;    // whether a block may run more than one step
  bool is_loop;    // whether the tasks are a whole step, so that no step's value outlives them
};

// The commands may take half of a block's shared memory.
inline int64_t most_commands(int64_t shared) { return shared / 2 / sizeof(Command) - 1; }

// Products with equal keys have the same matrix.
inline auto matrix_key(const program::Instruction& product) {
  const program::Access& at = product.operands[1];
  return std::tuple(at.buffer, at.offset, at.strides[1], at.strides[2], product.loops.depth,
                    product.loops.inner);
}
using MatrixKey = decltype(matrix_key({}));

inline runtime::Matrix matrix_of(const program::Instruction& product, const Memory& memory) {
  const program::Access& at = product.operands[1];
  return {memory.address(at),  memory.format, product.loops.depth,
          product.loops.inner, at.strides[1], at.strides[2]};
}

class Routine {
 public:
  // Any products' matrices must have their values by now.
  Routine(const Tasks& tasks, RoutineShape shape, const Sequences& sequences, Memory& memory)
      : shape_(shape), sequences_(sequences), element_bytes_(bytes_of(memory.format)) {
    const std::vector<bool> barriers = find_barriers(tasks, shape.lanes);
    cut_into_launches(barriers);
    const std::map<int, Usage> usage = find_usage(tasks);
    if (pieces_.size() == 1 && shape.lanes <= kThreads) stage(usage, memory);
    std::vector<std::pair<int, Rows>> homeless;
    for (const auto& [buffer, _] : usage) {
      if (staged_.count(buffer) || memory[buffer].data) continue;
      homeless.emplace_back(buffer, Rows::kByPart);
    }
    memory.make_room(homeless);
    std::vector<Command> commands(tasks.size() + 1);
    for (size_t index = 0; index < tasks.size(); ++index) {
      commands[index] = command(tasks[index], memory);
      if (barriers[index]) commands[index].flags |= kWaits;
    }
    pack_matrices(tasks, commands, memory);
    upload_tables(commands);
  }

  void operator()(Range steps, int64_t window_begin) const {
    // What passes from one launch to the next has room for one step of each part.
    const int64_t at_once = pieces_.size() > 1 ? shape_.parts : steps.size();
    for (int64_t begin = steps.begin; begin < steps.end; begin += at_once) {
      const Range own{begin, lesser(steps.end, begin + at_once)};
      for (const Range piece : pieces_) {
        Tables tables = tables_of(piece);
        tables.data = uploaded_.data() + piece.begin * (sizeof(Command) / sizeof(uint4));
        interpret({sequences_, tables, values_, shape_.lanes, own, window_begin},
                  lesser(shape_.parts, own.size()));
      }
    }
  }

 private:
  struct Staged {
    int64_t offset;  // in bytes, of where element 0 would be
    int stride;
    Rows rows;
  };

  // Blocks that share a sequence can wait for each other only by ending.
  void cut_into_launches(const std::vector<bool>& barriers) {
    for (int64_t index = 0; index < int64_t(barriers.size()); ++index) {
      if (index == 0 || (shape_.lanes > kThreads && barriers[index]) ||
          pieces_.back().size() == most_commands(shape_.shared)) {
        pieces_.push_back({index, index});
      }
      ++pieces_.back().end;
    }
  }

  Tables tables_of(Range piece) const {
    return {nullptr, int(piece.size()), int(outer_transfers_.size()), int(step_transfers_.size())};
  }

  int64_t room() const { return shape_.shared - values_ - tables_of(pieces_[0]).bytes(); }

  bool is_temporary(const Place& place) const {
    return place.area == Area::kBlock || (place.area == Area::kStep && shape_.is_loop);
  }

  // Moves into shared memory as many buffers as fit, first those that are touched most per byte.
  void stage(const std::map<int, Usage>& usage, const Memory& memory) {
    constexpr int64_t kWidestForOneStep = 1 << 13;
    std::vector<std::pair<int64_t, int>> order;
    for (const auto& [buffer, own] : usage) {
      const bool pays = shape_.repeats || own.elements.size() <= kWidestForOneStep;
      if (pays || is_temporary(memory[buffer])) {
        order.emplace_back(own.elements.size() / own.touches, buffer);
      }
    }
    std::sort(order.begin(), order.end());
    for (const auto& [_, buffer] : order) {
      const Place& place = memory[buffer];
      const Usage& own = usage.at(buffer);
      const bool by_step = place.rows == Rows::kInWindow || place.rows == Rows::kInRecord;
      const bool is_one = place.rows == Rows::kOne && !is_temporary(place);
      const bool is_double = by_step && shape_.repeats;
      const int64_t rows = is_one ? 1 : tile_rows(shape_.lanes) * (1 + is_double);
      const int64_t bytes = round_up(rows * own.elements.size() * element_bytes_, sizeof(uint4));
      if (bytes > room()) continue;
      const Staged staged{values_ - own.elements.begin * element_bytes_,
                          is_one ? 0 : int(own.elements.size()),
                          is_double ? Rows::kInTwoTiles : Rows::kInTile};
      const std::vector<Transfer> moves = transfers(place, own, staged, by_step);
      if (bytes + int64_t(moves.size() * sizeof(Transfer)) > room()) continue;
      values_ += bytes;
      staged_[buffer] = staged;
      std::vector<Transfer>& list = by_step ? step_transfers_ : outer_transfers_;
      list.insert(list.end(), moves.begin(), moves.end());
    }
  }

  std::vector<Transfer> transfers(const Place& place, const Usage& usage, const Staged& staged,
                                  bool by_step) const {
    constexpr int64_t kLeastForAWarp = 128;
    const int words = element_bytes_ / sizeof(unsigned);
    std::vector<Transfer> moves;
    if (is_temporary(place)) return moves;
    const auto add = [&](Range some, bool stores) {
      const int64_t piece =
          by_step ? greater(kLeastForAWarp, round_up(ceil_div(some.size(), kWarps), kWarp))
                  : some.size();
      for (int64_t first = some.begin; first < some.end; first += piece) {
        moves.push_back({reinterpret_cast<unsigned*>(place.data) + first * words,
                         place.stride * words, int(staged.offset + first * element_bytes_),
                         staged.stride * words, int(lesser(piece, some.end - first) * words),
                         place.rows, stores});
      }
    };
    // A sequence that has ended keeps its state.
    if (usage.reads_earlier || place.area == Area::kCarry) add(usage.elements, false);
    for (const Range some : usage.written) add(some, true);
    return moves;
  }

  Command command(const Task& task, const Memory& memory) const {
    Command own{};
    own.op = task.op;
    own.count = task.op == Op::kCumsum ? task.loops.outer * task.loops.inner : task.result_size();
    own.detail = task.folds() ? fold_sharing(task) : task.slot;
    own.outer = task.loops.outer;
    own.depth = Divisor::of(task.loops.depth);
    own.inner = Divisor::of(task.loops.inner);
    own.tensor = task.tensor;
    bool is_flat = program::is_map(task.op);
    for (int k = 0; k < 3; ++k) is_flat &= task.flat_stride(k) >= 0;
    bool is_narrow = is_flat && own.count <= shape_.lanes;
    task.each_touch([&](int buffer, auto...) { is_narrow &= staged_.count(buffer) > 0; });
    own.flags = (task.only_at_cuts ? kRunsAtCuts : kRunsWhenLive) | is_flat * kFlat |
                is_narrow * kNarrow | is_cheap(task.op) * kCheap;
    for (int v = 0; v < 4; ++v) {
      const int k = v == kResult || task.operands[v].buffer >= 0 || !is_narrow ? v : 0;
      const program::Access& at = v == kResult ? task.result : task.operands[k];
      if (at.buffer < 0 || (task.op == Op::kProduct && v == 1)) continue;
      Vector& vector = own.vectors[v];
      if (const auto found = staged_.find(at.buffer); found != staged_.end()) {
        const Staged& staged = found->second;
        vector = {reinterpret_cast<char*>(staged.offset + at.offset * element_bytes_),
                  staged.stride};
        own.rows[v] = staged.rows;
      } else {
        vector = {memory.address(at), int(memory[at.buffer].stride)};
        own.rows[v] = memory[at.buffer].rows;
      }
      vector.inner_stride = v == kResult ? 1 : is_flat ? task.flat_stride(k) : at.strides[2];
      if (v == kResult) continue;
      own.outer_strides[v] = at.strides[0];
      own.depth_strides[v] = at.strides[1];
    }
    return own;
  }

  // Lanes should read adjacent values, and then as few should be idle as can be.
  int fold_sharing(const Task& task) const {
    const bool along = task.operands[0].strides[2] > 1 || task.loops.inner == 1;
    const int least = along ? 8 : 1, most = along || task.loops.inner < 8 ? kWarp : 4;
    int shift = 0;
    while (1 << shift < lesser(most, task.loops.depth) &&
           (1 << shift < least || task.result_size() << (shift + 1) <= shape_.lanes)) {
      ++shift;
    }
    return shift;
  }

  // They take what is left of shared memory.
  void pack_matrices(const Tasks& tasks, std::vector<Command>& commands, Memory& memory) {
    std::map<MatrixKey, PackedMatrix> packed;
    for (size_t index = 0; index < tasks.size(); ++index) {
      const Task& task = tasks[index];
      if (task.op != Op::kProduct) continue;
      const auto shape = MatrixShape::of(task.loops.depth, task.loops.inner, sequences_.operand);
      const auto [entry, is_new] = packed.try_emplace(matrix_key(task));
      if (is_new) {
        char* data = memory.allocate(shape.bytes() / element_bytes_);
        const auto pack = element_bytes_ == 8 ? pack_matrix<double> : pack_matrix<float>;
        pack(matrix_of(task, memory), shape, sequences_.operand, reinterpret_cast<uint4*>(data));
        int trips = std::clamp<int64_t>((room() - int64_t(sizeof(Transfer))) / shape.trip_bytes(),
                                        0, shape.trips);
        if (trips < shape.trips) trips -= trips % kTrips;
        entry->second = {reinterpret_cast<uint4*>(data), shape.tiles, shape.trips, values_, trips};
        const int bytes = trips * shape.trip_bytes();
        if (bytes > 0) {
          outer_transfers_.push_back({reinterpret_cast<unsigned*>(data), 0, values_, 0,
                                      bytes / int(sizeof(unsigned)), Rows::kOne, false});
        }
        values_ += bytes;
      }
      commands[index].matrix = entry->second;
      commands[index].detail = shape.across;
    }
  }

  void upload_tables(const std::vector<Command>& commands) {
    std::vector<char> bytes;
    const auto append = [&](const auto& list) {
      const char* first = reinterpret_cast<const char*>(list.data());
      bytes.insert(bytes.end(), first, first + list.size() * sizeof list[0]);
    };
    // Each warp then gets its share of the loads, and of the stores.
    std::stable_partition(step_transfers_.begin(), step_transfers_.end(),
                          [](const Transfer& each) { return each.stores; });
    append(commands);
    append(outer_transfers_);
    append(step_transfers_);
    uploaded_ = upload(bytes.data(), bytes.size());
  }

  RoutineShape shape_;
  Sequences sequences_;
  int element_bytes_;
  std::vector<Range> pieces_;  // of the commands, one for each launch
  std::map<int, Staged> staged_;
  std::vector<Transfer> outer_transfers_, step_transfers_;
  int values_ = 0;  // bytes of shared memory
  runtime::Buffer<uint4> uploaded_{0};
};

}  // namespace torch_ext::cuda::interpreter
