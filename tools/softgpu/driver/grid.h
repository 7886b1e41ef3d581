// Runs a kernel's grid on the CPU.
#pragma once

#include "critical_path.h"

struct Grid {
  const Kernel* kernel;
  std::array<u32, 3> size;
  u32 shared_bytes;
  bool overlapped;
  std::vector<u64> arguments;

  u64 blocks() const {
    return u64(size[0]) * size[1] * size[2];
  }
};

struct RunOptions {
  bool profiled;  // count traffic, and find the middle block's critical path
  bool sampled;   // run the middle block alone, and count it once for every block
};

struct GridResult {
  Counts counts;
  Cycles critical_path;
  bool touched_pinned;
};

GridResult run_grid(const Grid& grid, RunOptions options);
