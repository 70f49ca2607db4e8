// How the threads of a group hand each other a stage's operand, and a row's statistics.
//
// All threads write, call arrive() and wait(), and then read. Two copies of everything are used in
// turn. That suffices: whoever writes the first again has waited for all to finish reading it.
#pragma once

#include "cells/layer_norm.h"
#include "cuda/resident/layout.h"

namespace torch_ext::cuda::resident {

// A unit has kOperands values in a stage's operand.
template <int kOperands, bool kPlain>
class Exchange {
 public:
  TE_DEVICE Exchange(const Layout& layout, const Packed& packed)
      : layout_(layout), packed_(packed) {
    if (in_grid()) return;
    // The padding of an operand's rows stays zero.
    uint4* words = reinterpret_cast<uint4*>(shared());
    for (int i = threadIdx.x; i < layout.exchange_bytes() / 16; i += kThreads) words[i] = {};
    if (in_cluster()) join_cluster();
  }

  // Once per step.
  TE_DEVICE void change_buffer() { buffer_ = layout_.buffer_bytes - buffer_; }

  TE_DEVICE int buffer() const { return buffer_; }

  // values(put) calls put(x) for each of this unit's values, gate by gate, from `offset` on.
  template <class Operand, class Values>
  TE_DEVICE void send(int offset, Operand operand, const Values& values) const {
    with_known(operand, [&](auto known) {
      constexpr Format kFormat = decltype(known)::value;
      using Word = std::conditional_t<kFormat == Format::kBFloat16 || kFormat == Format::kFloat16,
                                      std::uint16_t, unsigned>;
      const auto to = [&](char* buffers, const auto& store) {
        char* address = buffers + (buffer_ + offset);
        values([&](float x) {
          store(reinterpret_cast<Word*>(address), Word(operand_bits(x, kFormat)));
          address += kChunkBytes;
        });
      };
      if (in_grid()) return to(global(), [](Word* address, Word x) { store_fresh(address, x); });
      to(shared(), [](Word* address, Word x) { *address = x; });
    });
  }

  // Work that others do not need belongs between these two, where it costs nothing.
  TE_DEVICE void arrive() {
    __syncthreads();
    if (in_cluster()) copy_to_cluster();
    if (!in_grid()) return;
    arrivals_ += layout_.blocks;
    if (threadIdx.x == kSignaller) release_increment(counter());
  }

  TE_DEVICE void wait() {
    if (in_cluster()) {
      wait_for_bytes(barrier(), arrivals_ / 2 % 2);
      ++arrivals_;
    }
    if (!in_grid()) return;
    if (threadIdx.x == kSignaller) {
      // The difference is right when the counter wraps.
      for (int looks = 0; !(flags_ & kLost) && int(acquire_load(counter()) - arrivals_) < 0;) {
        if (++looks == kPatience) flags_ |= kLost;
      }
    }
    __syncthreads();
  }

  // A block whose wait ran out goes on without waiting, so that the launch ends, and fails here.
  TE_DEVICE void finish() const {
    if (in_cluster()) cluster_sync();
    assert(!(flags_ & kLost) && "the blocks of a recurrent layer must all keep running");
  }

  // Reads out[i] at offset + i * kStride, for the first `runs` runs of kRun, and at least one.
  template <int kStride, int kRun = 1, int kCount>
  TE_DEVICE void read(uint4 (&out)[kCount], int offset, int runs = kCount) const {
    const auto from = [&](const char* first, const auto& load) {
      unroll<kCount>([&](auto i) {
        if (i < kRun || i / kRun < runs) out[i] = load(first + i * kStride);
      });
    };
    if (in_grid()) return from(global() + offset, [](const char* at) { return load_fresh(at); });
    from(shared() + offset, [](const char* at) { return *reinterpret_cast<const uint4*>(at); });
  }

  // The moments of each of this thread's `values` in the set `used`, over the first `width` units
  // of its sequence. Each segment publishes its mean, and its squares about that mean.
  template <bool kVariances, int kCount>
  TE_DEVICE void moments(int row, int unit, int width, FieldSet used, const float (&values)[kCount],
                         Moments<float> (&out)[kCount]) {
    static_assert(kCount <= kMaxStatistics);
    constexpr int kEntryBytes = kMaxStatistics * 2 * sizeof(float), kPairs = (kCount + 1) / 2;
    flags_ ^= kSecondStatistics;
    const int table = 2 * layout_.buffer_bytes +
                      (flags_ & kSecondStatistics ? layout_.statistics_bytes : 0) +
                      (row & (layout_.sequences - 1)) * layout_.segments() * kEntryBytes;
    const auto size = [&](int segment) { return float(lesser(kTile, width - segment * kTile)); };
    const bool counts = unit < width,
               publishes = counts && unit % kTile == 0 && row < layout_.sequences;
    unroll<kCount>([&](auto k) {
      if (!contains(used, k)) return;
      const int entry = table + unit / kTile * kEntryBytes + 8 * k;
      const float mean = segment_sum(counts ? values[k] : 0) / size(unit / kTile);
      if (publishes) write(entry, __float_as_uint(mean));
      if (!kVariances) return;
      const float squares = segment_sum(counts ? (values[k] - mean) * (values[k] - mean) : 0);
      if (publishes) write(entry + 4, __float_as_uint(squares));
    });
    arrive();
    wait();

    // Measured from the first segment's mean, which is near enough that little cancels.
    const auto half = [](const uint4& pair, int k, int second) {
      return __uint_as_float(k % 2 ? (second ? pair.w : pair.z) : (second ? pair.y : pair.x));
    };
    uint4 first[kPairs], entry[kPairs];
    read<16>(first, table);
    float sums[kCount] = {}, squares[kCount] = {};
    for (int segment = unit % kTile; segment * kTile < width; segment += kTile) {
      read<16>(entry, table + segment * kEntryBytes);
      unroll<kCount>([&](auto k) {
        const float distance =
            half(entry[k / 2], k, 0) - (kVariances ? half(first[k / 2], k, 0) : 0);
        sums[k] += size(segment) * distance;
        squares[k] += half(entry[k / 2], k, 1) + size(segment) * distance * distance;
      });
    }
    unroll<kCount>([&](auto k) {
      if (!contains(used, k)) return;
      const float distance = out[k].mean = segment_sum(sums[k]) / width;
      if (!kVariances) return;
      out[k].mean += half(first[k / 2], k, 0);
      out[k].variance = segment_sum(squares[k]) / width - distance * distance;
    });
  }

 private:
  static constexpr unsigned kSecondStatistics = 1, kLost = 2;
  static constexpr int kSignaller = kThreads - 1;  // the last warp is the least likely to own units

  TE_DEVICE bool in_grid() const { return layout_.scope == Scope::kGrid; }
  TE_DEVICE bool in_cluster() const { return kPlain && layout_.scope == Scope::kCluster; }

  static TE_DEVICE float segment_sum(float x) {
    unroll<4>([&](auto round) { x += __shfl_xor_sync(kAllLanes, x, 1 << round); });
    return x;
  }

  TE_DEVICE char* shared() const { return shared_memory<char>() + layout_.exchange; }
  TE_DEVICE char* global() const {
    return packed_.exchange +
           (blockIdx.y * (kCounterBytes + layout_.exchange_bytes()) + kCounterBytes);
  }
  TE_DEVICE unsigned* counter() const {
    return reinterpret_cast<unsigned*>(global() - kCounterBytes);
  }

  TE_DEVICE void write(int offset, unsigned word) const {
    if (in_grid()) return store_fresh(reinterpret_cast<unsigned*>(global() + offset), word);
    *reinterpret_cast<unsigned*>(shared() + offset) = word;
  }

  // In a cluster, every block has the whole operand. It writes its own units there, and copies them
  // to the others in pieces of 16 bytes. A thread has one piece, and some of the blocks.

  TE_DEVICE std::uint64_t* barrier() const {
    return reinterpret_cast<std::uint64_t*>(shared_memory<char>() + layout_.barriers) +
           arrivals_ % 2;
  }

  TE_DEVICE void join_cluster() {
    const int own_bytes = layout_.units * bytes_of(layout_.operand), per_gate = own_bytes / 16;
    const int pieces = layout_.sequences * kOperands * per_gate, piece = threadIdx.x % pieces;
    const int gate = piece / per_gate % kOperands, row = piece / per_gate / kOperands;
    piece_ = layout_.operand_at(0, row, blockIdx.x * own_bytes + piece % per_gate * 16, kOperands) +
             gate * kChunkBytes;
    copiers_ = kThreads / pieces;
    first_distance_ = int(threadIdx.x) < copiers_ * pieces ? 1 + threadIdx.x / pieces : kMaxCluster;
    incoming_bytes_ = (layout_.blocks - 1) * pieces * 16;
    if (threadIdx.x < 2) init_byte_barrier(barrier() + threadIdx.x);
    cluster_sync();
  }

  TE_DEVICE void copy_to_cluster() const {
    if (threadIdx.x == kSignaller) expect_bytes(barrier(), incoming_bytes_);
    uint4* address = reinterpret_cast<uint4*>(shared() + buffer_ + piece_);
    const uint4 piece = *address;
#pragma unroll 1
    for (int distance = first_distance_; distance < layout_.blocks; distance += copiers_) {
      const int block = blockIdx.x + distance;
      store_in_block(block < layout_.blocks ? block : block - layout_.blocks, address, piece,
                     barrier());
    }
  }

  const Layout& layout_;
  const Packed& packed_;
  int buffer_ = 0;
  unsigned arrivals_ = 0, flags_ = 0;
  int piece_ = 0, copiers_ = 0, first_distance_ = 0, incoming_bytes_ = 0;
};

}  // namespace torch_ext::cuda::resident
