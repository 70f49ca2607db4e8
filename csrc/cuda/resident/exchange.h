// How the threads of a group hand each other a stage's operand, and a row's statistics.
//
// All threads write, call arrive() and wait(), and then read. Two copies of everything are used in
// turn. That suffices: whoever writes the first again has waited for all to finish reading it.
#pragma once

#include "cells/layer_norm.h"
#include "cuda/block.h"
#include "cuda/resident/layout.h"

namespace torch_ext::cuda::resident {

class Exchange {
 public:
  TE_DEVICE Exchange(const Layout& layout, const Packed& packed)
      : layout_(layout), packed_(packed) {
    if (!layout.alone()) return;
    // The padding of an operand's rows stays zero.
    unsigned* words = reinterpret_cast<unsigned*>(post<true>());
    for (int i = threadIdx.x; i < layout.post_bytes() / 4; i += kThreads) words[i] = 0;
  }

  // Work that others do not need belongs between these two, where it costs nothing.
  TE_DEVICE void arrive() {
    __syncthreads();
    if (layout_.alone()) return;
    arrivals_ += layout_.blocks;
    if (threadIdx.x == 0) release_increment(counter());
  }

  TE_DEVICE void wait() {
    if (layout_.alone()) return;
    if (threadIdx.x == 0) {
      // The difference is right when the counter wraps.
      for (int looks = 0; !(flags_ & kLost) && int(acquire_load(counter()) - arrivals_) < 0;) {
        if (++looks == kPatience) flags_ |= kLost;
      }
    }
    __syncthreads();
  }

  // A block whose wait ran out goes on without waiting, so that the launch ends, and fails here.
  TE_DEVICE void finish() const {
    assert(!(flags_ & kLost) && "the blocks of a recurrent layer must all keep running");
  }

  // Once per step.
  TE_DEVICE void change_mailbox() { flags_ ^= kSecondMailbox; }

  // Where a sequence's operand for a stage starts.
  TE_DEVICE int mail(const StageLayout& shape, int row) const {
    return (flags_ & kSecondMailbox ? layout_.mailbox_bytes : 0) + shape.mail +
           row * shape.mail_stride;
  }

  // values(put) calls put(k, x) for each element of the operand that this thread has.
  template <class Values>
  TE_DEVICE void send(const StageLayout& shape, int row, const Values& values) const {
    const auto to = [&](auto alone) {
      const auto as = [&](auto word, Format format) {
        using Word = decltype(word);
        Word* words = reinterpret_cast<Word*>(post<decltype(alone)::value>() + mail(shape, row));
        values([&](int k, float x) {
          write<decltype(alone)::value>(words + k, Word(operand_bits(x, format)));
        });
      };
      if (layout_.operand == Format::kBFloat16) return as(std::uint16_t{}, Format::kBFloat16);
      if (layout_.operand == Format::kFloat16) return as(std::uint16_t{}, Format::kFloat16);
      as(unsigned{},
         layout_.operand == Format::kFloat32 ? Format::kFloat32 : Format::kTensorFloat32);
    };
    layout_.alone() ? to(std::true_type{}) : to(std::false_type{});
  }

  // Reads out[i] at offset(i).
  template <int kCount, class Offset>
  TE_DEVICE void read(uint4 (&out)[kCount], const Offset& offset) const {
    if (layout_.alone()) {
      unroll<kCount>(
          [&](auto i) { out[i] = *reinterpret_cast<const uint4*>(post<true>() + offset(i)); });
    } else {
      unroll<kCount>([&](auto i) { out[i] = load_fresh(post<false>() + offset(i)); });
    }
  }

  // The moments of each of this thread's `values` in the set `used`, over the first `width` units
  // of its sequence. Each segment publishes its mean, and its squares about that mean.
  template <bool kVariances, int kCount>
  TE_DEVICE void moments(int row, int unit, int width, FieldSet used, const float (&values)[kCount],
                         Moments<float> (&out)[kCount]) {
    static_assert(kCount <= kMaxStatistics);
    constexpr int kEntryBytes = kMaxStatistics * 2 * sizeof(float), kPairs = (kCount + 1) / 2;
    flags_ ^= kSecondTable;
    const int table = 2 * layout_.mailbox_bytes +
                      (flags_ & kSecondTable ? layout_.table_bytes : 0) +
                      row % layout_.sequences * layout_.segments() * kEntryBytes;
    const auto size = [&](int segment) { return float(lesser(kTile, width - segment * kTile)); };
    const bool counts = unit < width,
               publishes = counts && unit % kTile == 0 && row < layout_.sequences;
    unroll<kCount>([&](auto k) {
      if (!contains(used, k)) return;
      const int entry = table + unit / kTile * kEntryBytes + 8 * k;
      const float mean = segment_sum(counts ? values[k] : 0) / size(unit / kTile);
      if (publishes) publish(entry, mean);
      if (!kVariances) return;
      const float squares = segment_sum(counts ? (values[k] - mean) * (values[k] - mean) : 0);
      if (publishes) publish(entry + 4, squares);
    });
    arrive();
    wait();

    // Measured from the first segment's mean, which is near enough that little cancels.
    const auto half = [](const uint4& pair, int k, int second) {
      return __uint_as_float(k % 2 ? (second ? pair.w : pair.z) : (second ? pair.y : pair.x));
    };
    uint4 first[kPairs], entry[kPairs];
    read(first, [&](int pair) { return table + 16 * pair; });
    float sums[kCount] = {}, squares[kCount] = {};
    for (int segment = unit % kTile; segment * kTile < width; segment += kTile) {
      read(entry, [&](int pair) { return table + segment * kEntryBytes + 16 * pair; });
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
  static constexpr unsigned kSecondMailbox = 1, kSecondTable = 2, kLost = 4;

  static TE_DEVICE float segment_sum(float x) {
    unroll<4>([&](auto round) { x += __shfl_xor_sync(kAllLanes, x, 1 << round); });
    return x;
  }

  template <bool kAlone>
  TE_DEVICE char* post() const {
    if (kAlone) return shared_memory<char>() + layout_.post;
    return packed_.post + (blockIdx.y * (kCounterBytes + layout_.post_bytes()) + kCounterBytes);
  }

  TE_DEVICE unsigned* counter() const {
    return reinterpret_cast<unsigned*>(post<false>() - kCounterBytes);
  }

  template <bool kAlone, class Word>
  static TE_DEVICE void write(Word* address, Word word) {
    kAlone ? void(*address = word) : store_fresh(address, word);
  }

  TE_DEVICE void publish(int offset, float x) const {
    if (layout_.alone()) {
      write<true>(reinterpret_cast<unsigned*>(post<true>() + offset), __float_as_uint(x));
    } else {
      write<false>(reinterpret_cast<unsigned*>(post<false>() + offset), __float_as_uint(x));
    }
  }

  const Layout& layout_;
  const Packed& packed_;
  unsigned arrivals_ = 0, flags_ = 0;
};

}  // namespace torch_ext::cuda::resident
