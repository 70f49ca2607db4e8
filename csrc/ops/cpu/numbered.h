// What the ops of stacks and streams share. An op cannot return an object, so each is kept under a
// number of the caller's choosing.
#pragma once

#include <mutex>
#include <unordered_map>

#include "ops/sequence_call.h"

namespace torch_ext {

template <class Object>
class Numbered {
 public:
  static std::shared_ptr<Object> find(int64_t number) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(number);
    return found == objects_.end() ? nullptr : found->second;
  }

  // Returns the one before, whose tensors may need Python's lock to go.
  static std::shared_ptr<Object> replace(int64_t number, std::shared_ptr<Object> object) {
    const std::lock_guard lock(mutex_);
    objects_[number].swap(object);
    if (!objects_[number]) objects_.erase(number);
    return object;
  }

 private:
  static inline std::mutex mutex_;
  // It outlives Python.
  static inline auto& objects_ = *new std::unordered_map<int64_t, std::shared_ptr<Object>>;
};

inline bool fits(const Tensor& tensor, const char* name, Shape shape) {
  if (dtype_of(tensor) != ScalarType::Float || !tensor.sizes().equals(shape)) return false;
  admit(tensor, name, tensor);
  return true;
}

inline Batch dense_batch(int64_t steps, int64_t size, bool batch_first) {
  Batch batch;
  batch.size = size;
  batch.steps = steps;
  batch.rows = steps * size;
  batch.batch_first = batch_first;
  return batch;
}

// Returns what `batch` then points into. It is a copy, which no other thread can change.
inline std::vector<int64_t> take_lengths(Batch& batch, const OptionalTensor& given) {
  if (!given) return {};
  const Tensor indices = as_indices(*given, "lengths");
  admit(indices, "lengths", indices);
  std::vector<int64_t> lengths(read<int64_t>(indices), read<int64_t>(indices) + indices.numel());
  batch.lengths = lengths.data();
  check_lengths(batch, lengths.size());
  return lengths;
}

}  // namespace torch_ext
