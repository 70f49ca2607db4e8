// Working memory for one call.
#pragma once

#include "core/runtime.h"

namespace torch_ext::cpu {

// The allocator gives large blocks back to the system, and faulting them in again can take as long
// as the call. So each thread keeps what it used last, up to this much.
constexpr int64_t kKeptScratchBytes = 64 << 20;

std::shared_ptr<void> take_scratch(int64_t bytes);

// Uninitialised and 64-byte aligned.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count = 0) : memory_(take_scratch(count * sizeof(T))) {}
  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  std::shared_ptr<void> memory_;
};

}  // namespace torch_ext::cpu
