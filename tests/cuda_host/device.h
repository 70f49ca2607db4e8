// What the host's stand-in for a GPU is like, and how tests disturb it.
#pragma once

#include <cuda_runtime.h>

namespace cuda_host {

// tests/cuda_host/host.py has the same fields, and the real devices' values.
struct Settings {
  int processors = 6;  // so few, and so small a cache, that small tests fill them
  int cache_bytes = 16 << 10;
  int shared_per_block = 227 << 10;
  int major = 9;
  int seed = 0;               // of the order in which blocks and warps run
  int host_sees_lengths = 0;  // if not, the ops take every tensor of lengths for a GPU's
  int skips_waits = 0;        // a fault: every wait for other blocks ends at once
  int loses_arrivals = 0;     // a fault: none ever ends
  int shares_device = 0;      // as under MPS: no cooperative launch fits
  int watches_asserts = 0;    // a failed assert is then no error
};

struct Counts {
  int synchronisations, launches, cooperative_launches, cluster_launches, tensor_core_products,
      gemm_rows;
  const char* failed_assert;
};

extern Settings settings;
extern Counts counts;

// Runs a grid with `at_once` blocks at a time, which may be a cluster. Returns what went wrong.
cudaError_t run_grid(dim3 grid, unsigned threads, size_t shared, unsigned at_once, bool clustered,
                     const std::function<void()>& body);

}  // namespace cuda_host
