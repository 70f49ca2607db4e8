// Streams a WAV file through the model that compare.py compiled, and prints each frame's scores.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch_ext/load.h>

#include <cstdio>

#include "wav.h"

int main(int count, char** arguments) try {
  if (count != 4) {
    std::fprintf(stderr, "usage: stream_wav KERNELS_FOLDER MODEL.pt2 RECORDING.wav\n");
    return 2;
  }
  Recording recording = read_wav(arguments[3]);
  std::fprintf(stderr, "kernels: %s\n", torch_ext::load(arguments[1]).c_str());
  torch::inductor::AOTIModelPackageLoader model(arguments[2]);
  const auto setting = [metadata = model.get_metadata()](const char* name) {
    return std::stol(metadata.at(name));
  };
  if (recording.rate != setting("rate")) {
    throw std::runtime_error("the model takes " + std::to_string(setting("rate")) +
                             " samples a second, got " + std::to_string(recording.rate));
  }

  const c10::InferenceMode inference;
  const int64_t hop = setting("hop"), frames = (recording.samples.size() + hop - 1) / hop;
  recording.samples.resize(frames * hop);  // silence completes the last frame
  at::Tensor state = at::zeros({setting("layers"), 1, setting("hidden")});
  for (int64_t frame = 0; frame < frames; ++frame) {
    const at::Tensor samples = at::from_blob(&recording.samples[frame * hop], {1, hop});
    const std::vector<at::Tensor> results = model.run({samples, state});
    state = results[1];
    const at::Tensor scores = results[0].contiguous();
    for (int64_t i = 0; i < scores.numel(); ++i) {
      std::printf("%.9g ", scores.const_data_ptr<float>()[i]);
    }
    std::printf("\n");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "stream_wav: %s\n", error.what());
  return 1;
}
