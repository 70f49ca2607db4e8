// The driver for small cells without tensor cores: one launch, in which each block runs a tile of
// the batch from end to end with the recurrent weights and its work rows in shared memory.
#pragma once

#include "cuda/passes.h"

namespace torch_ext::cuda {

template <class Pass, class T = typename Pass::Scalar>
class Persistent {
 public:
  // A step takes as long as reading the weights does, so a tile of several sequences pays only
  // once the processors are all taken.
  explicit Persistent(const Pass& pass) : pass_(pass) {
    lay_out(pass.call.batch.size * pass.call.directions > processors() ? kWideTile : 1);
    if (!fits()) lay_out(1);
  }

  int64_t shared_size() const { return size_ * sizeof(T); }
  bool fits() const { return shared_size() <= shared_limit(); }

  void run() const {
    launch(ceil_div(pass_.call.batch.size, tile_), pass_.call.directions, shared_size(), *this);
  }

  TE_DEVICE void operator()() const {
    const SequenceThreads threads(pass_.call.batch, tile_);
    const int own = threadIdx.x / threads.size;
    T* work = work_row(own);
    for (int index = 0; index < pass_.stages(); ++index) load_weights(threads.direction, index);
    const Range steps = pass_.steps;
    const int64_t longest = lesser(reduce(threads.length, kThreads, Greater{}), steps.end);
    for (int64_t step = steps.begin;; ++step) {
      for (int index = 0; index < pass_.stages(); ++index) {
        pass_.pointwise(threads, work, step, index);
        if (step >= longest) return;
        const Gemm gemm = pass_.gemm(threads.direction, index);
        __syncthreads();
        // The product reads whole packets, so the source is copied to where it is aligned.
        T* source = source_row(own);
        threads.each(round_up(gemm.matrix.rows, kPacket), [&](int k) {
          const bool live = pass_.has(threads, step) && k < gemm.matrix.rows;
          source[k] = live ? pass_.source(threads, gemm, work, k) : T(0);
        });
        __syncthreads();
        tile_ == 1 ? multiply<1>(gemm, index) : multiply<kWideTile>(gemm, index);
        __syncthreads();
      }
    }
  }

 private:
  static constexpr int kWideTile = 4, kPacket = 16 / sizeof(T);

  struct alignas(16) Packet {
    T values[kPacket];
  };

  // Shared memory: each stage's weights as [packet of rows][column], the sources, the work rows.
  void lay_out(int tile) {
    tile_ = tile;
    size_ = source_width_ = 0;
    for (int index = 0; index < pass_.stages(); ++index) {
      const Matrix matrix = pass_.gemm(0, index).matrix;
      weights_[index] = size_;
      size_ += round_up(matrix.rows, kPacket) * matrix.columns;
      source_width_ = greater(source_width_, round_up(matrix.rows, kPacket));
    }
    sources_ = size_;
    work_ = sources_ + tile * source_width_;
    size_ = work_ + tile * pass_.work_width();
  }

  TE_DEVICE T* source_row(int row) const {
    return shared_memory<T>() + sources_ + row * source_width_;
  }
  TE_DEVICE T* work_row(int row) const {
    return shared_memory<T>() + work_ + row * pass_.work_width();
  }

  TE_DEVICE void load_weights(int direction, int index) const {
    const Matrix matrix = pass_.gemm(direction, index).matrix;
    const int columns = matrix.columns, size = round_up(matrix.rows, kPacket) * columns;
    T* weights = shared_memory<T>() + weights_[index];
    for (int i = threadIdx.x; i < size; i += kThreads) {
      const int column = i / kPacket % columns, k = i / kPacket / columns * kPacket + i % kPacket;
      const int64_t index = k * matrix.row_stride + column * matrix.column_stride;
      weights[i] = k < matrix.rows ? load_as<T>(matrix.data, index, matrix.format) : 0;
    }
  }

  // A thread per column; it uses each weight for all rows of the tile.
  template <int kRows>
  TE_DEVICE void multiply(const Gemm& gemm, int index) const {
    const int columns = gemm.matrix.columns, packets = ceil_div(gemm.matrix.rows, kPacket);
    const auto* weights = reinterpret_cast<const Packet*>(shared_memory<T>() + weights_[index]);
    for (int column = threadIdx.x; column < columns; column += kThreads) {
      T sums[kRows][2] = {};  // two chains hide the latency of an addition
#pragma unroll 4
      for (int p = 0; p < packets; ++p) {
        const Packet weight = weights[p * columns + column];
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const Packet source = reinterpret_cast<const Packet*>(source_row(row))[p];
#pragma unroll
          for (int k = 0; k < kPacket; ++k) sums[row][k % 2] += weight.values[k] * source.values[k];
        }
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Sequence owner{int(blockIdx.y), int64_t(blockIdx.x) * kRows + row};
        if (owner.b >= pass_.call.batch.size) continue;
        pass_.deliver(owner, gemm, work_row(row), column, sums[row][0] + sums[row][1]);
      }
    }
  }

  Pass pass_;
  int tile_;
  int64_t weights_[kMaxProducts] = {}, sources_, source_width_, work_, size_;  // in elements
};

}  // namespace torch_ext::cuda
