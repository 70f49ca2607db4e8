// Prints the GFLOP/s of independent fused multiply-adds on argv[1] threads.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "cpu/simd.h"

using namespace torch_ext::cpu;

constexpr int kChains = kRegisters - 4;
constexpr long kRounds = 5'000'000;

void spin() {
  Vec<float> sums[kChains] = {}, a{}, b{};
  asm volatile("" : "+m"(sums), "+m"(a), "+m"(b));
  Vec<float> own[kChains];
  TE_UNROLL for (int i = 0; i < kChains; ++i) own[i] = sums[i];
  const Vec<float> scale = a + 0.5f, shift = b + 1.0f;
  for (long round = 0; round < kRounds; ++round) {
    TE_UNROLL for (int i = 0; i < kChains; ++i) own[i] = own[i] * scale + shift;
  }
  TE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = own[i];
  asm volatile("" : : "m"(sums));
}

int main(int, char** argv) {
  const int count = std::atoi(argv[1]);
  double best = 0;
  for (int attempt = 0; attempt < 100; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int i = 0; i < count; ++i) threads.emplace_back(spin);
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    const double rate = 2e-9 * count * kRounds * kChains * kLanes<float> / time.count();
    if (rate > best) best = rate;
  }
  std::printf("%f\n", best);
}
