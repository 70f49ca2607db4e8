#include "cpu/scratch.h"

#include <list>

namespace torch_ext::cpu {
namespace {

constexpr size_t kKeptBlocks = 32;

struct Block {
  std::shared_ptr<void> memory;
  int64_t bytes;
};

// A block is in use for as long as anybody else shares it. The latest taken come first.
thread_local std::list<Block> kept;

}  // namespace

std::shared_ptr<void> take_scratch(int64_t bytes) {
#if defined(__SANITIZE_ADDRESS__)
  return runtime::allocate(bytes);  // a roomier block would hide an overrun
#endif
  if (bytes == 0 || bytes > kKeptScratchBytes) return runtime::allocate(bytes);
  auto best = kept.end();
  for (auto block = kept.begin(); block != kept.end(); ++block) {
    if (block->memory.use_count() > 1 || block->bytes < bytes || block->bytes > 2 * bytes) continue;
    if (best == kept.end() || block->bytes < best->bytes) best = block;
    if (block->bytes == bytes) break;
  }
  if (best != kept.end()) {
    kept.splice(kept.begin(), kept, best);
    return best->memory;
  }
  kept.push_front({runtime::allocate(bytes), bytes});
  int64_t total = 0;
  kept.remove_if([&](const Block& block) { return (total += block.bytes) > kKeptScratchBytes; });
  if (kept.size() > kKeptBlocks) kept.pop_back();
  return kept.front().memory;
}

}  // namespace torch_ext::cpu
