// The clock that events read. It is rough but repeatable, and is there to exercise a tuner.
// Figures worth quoting come from time_model.py.
#pragma once

#include <numeric>

#include "grid.h"
#include "settings.h"

// One clock serves all streams, since their work never overlaps here.
inline double gpu_microseconds = 0;

inline void advance_clock(double microseconds) {
  gpu_microseconds += microseconds * number_setting("SOFTGPU_SLOWDOWN", 1);
}

inline double launch_microseconds(const Grid& grid, const Counts& counts) {
  constexpr double START_CYCLES = 2400;
  constexpr double OVERLAPPED_START_CYCLES = 2000;
  constexpr double INSTRUCTION_CYCLES = 0.9;
  constexpr double INT8_MACS_IN_A_CYCLE = 2048;

  u64 instructions = std::accumulate(&counts[INTEGER], &counts[CONTROL] + 1, u64(0));
  u64 int8_macs = counts[MACS_INT8] + 2 * counts[MACS_FP16];
  double all_blocks = INSTRUCTION_CYCLES * instructions + int8_macs / INT8_MACS_IN_A_CYCLE;
  u64 waves = (grid.blocks() + board().multiprocessors - 1) / board().multiprocessors;
  double start = grid.overlapped ? OVERLAPPED_START_CYCLES : START_CYCLES;
  return (start + waves * all_blocks / grid.blocks()) / board().megahertz;
}

inline double copy_microseconds(u64 bytes) {
  constexpr double START_MICROSECONDS = 2;
  constexpr double BYTES_IN_A_MICROSECOND = 20'000;
  return START_MICROSECONDS + bytes / BYTES_IN_A_MICROSECOND;
}
