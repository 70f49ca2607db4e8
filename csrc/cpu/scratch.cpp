#include "cpu/scratch.h"

#include <list>

namespace torch_ext::cpu {
namespace {

#if defined(__SANITIZE_ADDRESS__)
constexpr int64_t kLeastKept = kKeptScratchBytes;  // a roomier block would hide an overrun
#else
constexpr int64_t kLeastKept = 32 << 10;
#endif

struct Block {
  std::shared_ptr<void> memory;
  int64_t bytes;
};

// A block is in use for as long as anybody else shares it. The latest taken come first.
thread_local std::list<Block> kept;

}  // namespace

std::shared_ptr<void> take_scratch(int64_t bytes) {
  if (bytes <= kLeastKept || bytes > kKeptScratchBytes) return runtime::allocate(bytes);
  auto best = kept.end();
  for (auto block = kept.begin(); block != kept.end(); ++block) {
    if (block->memory.use_count() > 1 || block->bytes < bytes || block->bytes > 2 * bytes) continue;
    if (best == kept.end() || block->bytes < best->bytes) best = block;
  }
  if (best != kept.end()) {
    kept.splice(kept.begin(), kept, best);
    return best->memory;
  }
  kept.push_front({runtime::allocate(bytes), bytes});
  int64_t total = 0;
  kept.remove_if([&](const Block& block) { return (total += block.bytes) > kKeptScratchBytes; });
  return kept.front().memory;
}

}  // namespace torch_ext::cpu
