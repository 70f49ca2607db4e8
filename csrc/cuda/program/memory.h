// Where a plan's buffers lie in global memory.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda/program/code.h"
#include "program/program.h"

namespace torch_ext::cuda::interpreter {

using program::Area;

struct Upload {
  static constexpr int kWords = 250;  // a kernel's arguments may take 4 KB

  uint4 words[kWords];
  uint4* to;
  unsigned count;

  TE_DEVICE void operator()() const {
    if (threadIdx.x < count) to[threadIdx.x] = words[threadIdx.x];
  }
};

// The bytes travel as kernels' arguments. That waits for nothing, and a CUDA graph keeps them.
inline runtime::Buffer<uint4> upload(const void* data, int64_t bytes) {
  const runtime::Buffer<uint4> copy(ceil_div(bytes, sizeof(uint4)));
  Upload part{};
  for (int64_t done = 0; done < bytes; done += sizeof part.words) {
    const int64_t size = lesser(bytes - done, sizeof part.words);
    std::memcpy(part.words, static_cast<const char*>(data) + done, size);
    part.to = copy.data() + done / sizeof(uint4);
    part.count = ceil_div(size, sizeof(uint4));
    launch(1, 1, 0, part);
  }
  return copy;
}

struct Place {
  Area area;
  int64_t width;
  Rows rows = Rows::kOne;
  char* data = nullptr;
  int64_t stride = 0;  // between rows, in elements
};

// A call goes through its steps in *windows*, whose rows are [step][sequence], padding included.
// Outside the time loop, a window's steps are cut into *parts*, each for other blocks.
struct Extent {
  int64_t sequences, window_steps, parts;
};

class Memory {
 public:
  Memory(const program::Plan& plan, Extent extent, Format format) : extent(extent), format(format) {
    for (const program::Buffer& buffer : plan.buffers)
      places_.push_back({buffer.area, buffer.width});
  }

  const Extent extent;
  const Format format;

  int size() const { return places_.size(); }
  const Place& operator[](int buffer) const { return places_[buffer]; }

  // A buffer that the plan does not know of.
  int add(Area area, int64_t width, Rows rows, const void* data) {
    places_.push_back({area, width});
    put(size() - 1, rows, data);
    return size() - 1;
  }

  void put(int buffer, Rows rows, const void* data, int64_t stride = 0) {
    Place& place = places_[buffer];
    place.rows = rows;
    place.data = static_cast<char*>(const_cast<void*>(data));
    place.stride = rows == Rows::kOne ? 0 : greater(stride, place.width);
  }

  int64_t count(Rows rows) const {
    const int64_t lines = rows == Rows::kByPart     ? extent.parts
                          : rows == Rows::kInWindow ? extent.window_steps
                                                    : 1;
    return rows == Rows::kOne ? 1 : lines * extent.sequences;
  }

  char* allocate(int64_t elements) {
    return owned_.emplace_back(elements * bytes_of(format)).data();
  }

  // Gives the buffers memory of their own, in one allocation.
  void make_room(const std::vector<std::pair<int, Rows>>& buffers) {
    constexpr int64_t kAlignment = 64;
    const auto size = [&](int buffer, Rows rows) {
      return round_up(count(rows) * places_[buffer].width, kAlignment);
    };
    int64_t total = 0;
    for (const auto& [buffer, rows] : buffers) total += size(buffer, rows);
    char* next = allocate(total);
    for (const auto& [buffer, rows] : buffers) {
      put(buffer, rows, next);
      next += size(buffer, rows) * bytes_of(format);
    }
  }

  // Of an access's first element, for the first sequence at a step.
  char* address(const program::Access& access, int64_t step = 0, int64_t window_begin = 0) const {
    const Place& place = places_[access.buffer];
    const int64_t line = place.rows == Rows::kInRecord   ? step
                         : place.rows == Rows::kInWindow ? step - window_begin
                                                         : 0;
    return place.data + (line * extent.sequences * place.stride + access.offset) * bytes_of(format);
  }

 private:
  std::vector<Place> places_;
  std::vector<runtime::Buffer<char>> owned_;
};

}  // namespace torch_ext::cuda::interpreter
