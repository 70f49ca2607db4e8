// The forward time loop. Inputs are projected a chunk of steps at a time, so that the sums are
// still in cache when the recurrence reaches them.
#include "cpu/flags.h"
#include "cpu/padding.h"
#include "cpu/scratch.h"
#include "cpu/slice.h"

namespace torch_ext::cpu {
namespace {

template <class T>
class ForwardLoop : Slice<T, ForwardRow<T>> {
  using Base = Slice<T, ForwardRow<T>>;
  using Base::alive, Base::call, Base::direction, Base::members, Base::plan, Base::ranks,
      Base::schedule, Base::steps, Base::time;

 public:
  using Weights = ForwardWeights<T>;

  ForwardLoop(const Recurrence<T>& call, CellSteps<ForwardRow<T>> cell, const Schedule& schedule,
              int direction, Range ranks, int members, const Weights& weights,
              const RecurrentForward& io)
      : Base(call, cell, schedule, direction, ranks, members),
        weights_(weights),
        io_(io),
        chunk_(greater(1, lesser(steps, kChunkRows / greater(1, ranks.size())))),
        state_stride_(round_up(plan.state_size, kAlignment)),
        record_stride_(round_up(plan.record_width, kAlignment)) {
    lay_out();
  }

  void run(Team::Member& self) {
    for (int64_t first = 0; first < steps; first += chunk_) {
      const Range chunk{first, lesser(first + chunk_, steps)};
      self.phase([&](int member) { project(chunk, member); });
      for (int64_t step = chunk.begin; step < chunk.end; ++step) {
        for (int stage = 0; stage < plan.stages.size; ++stage) {
          self.phase([&](int member) {
            add_product(step, stage, member);
            if (!this->shares_rows()) apply_cell(step, stage, member);
          });
          if (this->shares_rows()) self.phase([&](int member) { apply_cell(step, stage, member); });
        }
      }
    }
    self.phase([&](int member) { finish({member, members}); });
  }

 private:
  static constexpr int64_t kAlignment = 64 / sizeof(T);

  void lay_out() {
    const int64_t states = ranks.size() * state_stride_;
    // One more step than a chunk, since a chunk's last step writes the next one's state.
    const int64_t ring = call.saved ? 0 : (chunk_ + 1) * ranks.size() * record_stride_;
    // In a shared ring, a core that fetches ahead takes lines that the next member is writing.
    const bool is_small = members * ring * int64_t(sizeof(T)) <= kKeptScratchBytes / 8;
    if (members > 1 && is_small && !this->shares_rows()) ring_stride_ = ring;
    const int64_t rings = ring + ring_stride_ * (members - 1);
    const int64_t dropped =
        call.dropout ? members * lesser(ranks.size(), kRowBlock) * state_stride_ : 0;
    memory_ = Scratch<T>(states + rings + dropped);
    last_states_ = memory_.data();
    ring_ = last_states_ + states;
    dropped_ = ring_ + rings;
  }

  // The records of one step, by rank.
  struct Records {
    T* first;
    int64_t first_rank, stride;
    T* operator[](int64_t rank) const { return first + (rank - first_rank) * stride; }
  };

  Records records(int64_t step, int member) const {
    if (call.saved) {
      return {this->saved_record(time(step), ranks.begin), ranks.begin, plan.record_width};
    }
    return {ring_ + member * ring_stride_ + step % (chunk_ + 1) * ranks.size() * record_stride_,
            ranks.begin, record_stride_};
  }

  T* last_state(int64_t rank) const { return last_states_ + (rank - ranks.begin) * state_stride_; }

  // A store that misses the cache holds up all later ones. The processor itself fetches ahead only
  // along a long row.
  static TE_INLINE void fetch_output(const char* row, Range units) {
    constexpr int64_t kMostUnits = 16 * kLine<T>;
    const int64_t end = row ? lesser(units.end, units.begin + kMostUnits) : 0;
    for (int64_t unit = units.begin; unit < end; unit += kLine<T>) {
      __builtin_prefetch(row + unit * sizeof(T), 1);
    }
  }

  // Starts the records of a chunk: the input products, and each state that no earlier step writes.
  void project(Range chunk, int member) const {
    const Share share{member, members};
    const T* inputs[kRowBlock];
    T* targets[kRowBlock];
    int count = 0;
    const auto flush = [&] {
      for (int i = 0; i < plan.inputs.size; ++i) {
        multiply<T>(count, {inputs}, weights_.operand(member, plan.stages.size + i),
                    {targets, plan.inputs[i].target}, {});
      }
      count = 0;
    };
    const Range blank = share.units<T>(plan.blank_width);
    for (int64_t step = chunk.begin; step < chunk.end; ++step) {
      const int64_t t = time(step);
      const Records current = records(step, member);
      const auto input = this->rows_of(call.input, t);
      const Range live = alive(t);
      const int64_t continuing = step ? alive(time(step - 1)).end : 0;
      for (int64_t rank = call.reset.data ? live.begin : greater(live.begin, continuing);
           rank < live.end; ++rank) {
        if (this->cut_before(t, rank)) {
          this->load_state(current[rank] + plan.state, io_.restart, rank, share);
        } else if (rank >= continuing) {
          this->load_state(current[rank] + plan.state, io_.initial, rank, share);
        }
      }
      for (int64_t rank = live.begin; rank < live.end; ++rank) {
        zero(current[rank] + plan.sums_width, blank);
        inputs[count] = reinterpret_cast<const T*>(input[schedule.sequence(rank)]);
        targets[count] = current[rank];
        if (++count == kRowBlock) flush();
      }
    }
    flush();
  }

  // Copies the other members' units of a product's source from their rings.
  void gather(T* const* rows, int count, const Product& product, int member) const {
    for (int other = 0; other < members; ++other) {
      if (other == member) continue;
      const Range units = Share{other, members}.units<T>(product.depth);
      for (int i = 0; i < count; ++i) {
        T* source = rows[i] + product.source;
        copy_or_zero(source, source + (other - member) * ring_stride_, units);
      }
    }
  }

  void add_product(int64_t step, int stage, int member) const {
    const Product& product = plan.stages[stage];
    const Records current = records(step, member);
    in_groups(alive(time(step)), kRowBlock, [&](Range group) {
      T* rows[kRowBlock];
      const T* sources[kRowBlock];
      for (int i = 0; i < group.size(); ++i) {
        rows[i] = current[group.begin + i];
        sources[i] = rows[i] + product.source;
      }
      if (ring_stride_) {
        gather(rows, group.size(), product, member);
      } else {
        this->fetch_shared(sources, group.size(), product.depth);
      }
      for (int i = 0; call.drops(product) && i < group.size(); ++i) {
        T* own = dropped_ + (member * lesser(ranks.size(), kRowBlock) + i) * state_stride_;
        drop(own, std::exchange(sources[i], own), this->dropout_row(group.begin + i),
             call.dropout_scale, {0, product.depth});
      }
      multiply<T>(group.size(), {sources}, weights_.operand(member, stage), {rows, product.target},
                  {/*accumulate=*/true, /*word_step=*/0, {}, /*backwards=*/step % 2 == 0});
    });
  }

  __attribute__((noinline)) void apply_cell(int64_t step, int stage, int member) const {
    const int64_t t = time(step);
    const bool more = step + 1 < steps;
    const Records current = records(step, member),
                  following = more ? records(step + 1, member) : current;
    const int64_t next_t = time(step + 1), continuing = more ? alive(next_t).end : 0;
    StepRows<char> outputs[kMaxStates];
    TE_UNROLL for (int part = 0; part < kMaxStates; ++part) {
      outputs[part] = this->state_rows(io_.outputs[part], part, t);
    }
    const auto zoneout = this->zoneout_rows(t);
    const auto next_output =
        more && stage == 0 ? this->state_rows(io_.outputs[0], 0, next_t) : StepRows<char>{};
    const Range own_units = Share{member, members}.units<T>(plan.states[0].width);
    const int64_t state = plan.state;
    this->run_cell(t, stage, member, [&](int64_t rank, ForwardRow<T>& row) TE_LAMBDA {
      const int64_t b = schedule.sequence(rank);
      const bool flows = rank < continuing && !this->cut_before(next_t, rank);
      row.record = current[rank];
      row.next = flows ? following[rank] + state : last_state(rank);
      TE_UNROLL for (int part = 0; part < kMaxStates; ++part) row.outputs[part] = outputs[part][b];
      row.zoneout = zoneout[b];
      if (flows) fetch_output(next_output[b], own_units);
    });
  }

  void finish(Share share) const {
    for (int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
      if (schedule.length(rank) == 0) this->load_state(last_state(rank), io_.initial, rank, share);
      this->store_state(io_.final, last_state(rank), rank, share);
    }
  }

  const Weights& weights_;
  const RecurrentForward& io_;
  const int64_t chunk_;  // steps
  const int64_t state_stride_, record_stride_;
  int64_t ring_stride_ = 0;  // from one member's ring to the next; zero if they share one
  T* last_states_ = nullptr;
  T* ring_ = nullptr;     // inference's records
  T* dropped_ = nullptr;  // each member's copy of a product's sources, after dropout
  Scratch<T> memory_;
};

}  // namespace

template <class T>
void forward_loop(const Recurrence<T>& call, CellSteps<ForwardRow<T>> cell,
                  const RecurrentForward& io) {
  const Schedule schedule(call.batch);
  for (int part = 0; part < call.plan.outputs; ++part) {
    clear_padding(call.batch, schedule.live_rows(), typed<T>(io.outputs[part]),
                  call.directions * call.plan.states[part].width);
  }
  Slices<ForwardLoop<T>>(call, cell, schedule, io).run();
}

#define TE_INSTANTIATE(T)                                                    \
  template void forward_loop(const Recurrence<T>&, CellSteps<ForwardRow<T>>, \
                             const RecurrentForward&);
TE_INSTANTIATE(float)
TE_INSTANTIATE(double)
#undef TE_INSTANTIATE

}  // namespace torch_ext::cpu
