// The driver for tensor cores: one launch runs the whole sequence in both directions, with the
// recurrent weights in registers and shared memory, and each unit's fields in a thread's registers.
#pragma once

#include "cuda/resident/backward.h"
#include "cuda/resident/forward.h"

namespace torch_ext::cuda::resident {

template <class Cell, class Loop, bool kPlain>
struct Kernel : Arguments<Cell, Loop> {
  TE_DEVICE void operator()() const {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
    std::conditional_t<Loop::kBackward, Backward<Cell, kPlain>, Forward<Cell, kPlain>> self(*this);
    const int jobs = this->loop.call.directions * this->layout.jobs_per_direction;
    for (int job = blockIdx.y; job < jobs; job += gridDim.y) self.run(job);
    self.finish();
#endif
  }
};

template <class Cell, class Loop>
class Driver {
 public:
  Driver(const Loop& loop, const Cell* cells) : arguments_{loop, {cells[0], cells[1]}} {
    with_kernel([&](auto* kernel, Build build) {
      using Own = std::remove_pointer_t<decltype(kernel)>;
      choice_ = choose_layout(loop.call, build, occupancy<Own>());
    });
  }

  bool fits() const { return choice_.has_value(); }
  double step_microseconds() const { return choice_->microseconds; }

  // Returns false, having written nothing, if the device refuses to run a group's blocks together.
  bool run() {
    bool ran = true;
    if (arguments_.loop.call.batch.size == 0) return ran;
    const Layout& layout = arguments_.layout = choice_->layout;
    with_kernel([&](auto* kernel, Build build) {
      const runtime::Buffer<char> memory = pack(arguments_.loop, build, layout, arguments_.packed);
      const std::remove_pointer_t<decltype(kernel)> own{arguments_};
      if (layout.scope == Scope::kGrid) {
        ran = launch_together(layout.blocks, layout.groups, layout.shared_bytes, own);
        return;
      }
      cudaLaunchAttribute cluster = clusters_of(layout.blocks);
      launch(layout.blocks, layout.groups, layout.shared_bytes, own,
             layout.scope == Scope::kCluster ? &cluster : nullptr);
    });
    return ran;
  }

 private:
  template <class Body>
  void with_kernel(const Body& body) const {
    const auto with = [&](auto plain) {
      constexpr bool kPlain = decltype(plain)::value;
      body(static_cast<Kernel<Cell, Loop, kPlain>*>(nullptr),
           kBuild<Cell, Loop::kBackward, kPlain>);
    };
    is_plain(arguments_.loop.call, arguments_.cells) ? with(std::true_type{})
                                                     : with(std::false_type{});
  }

  Arguments<Cell, Loop> arguments_;
  std::optional<Choice> choice_;
};

}  // namespace torch_ext::cuda::resident
