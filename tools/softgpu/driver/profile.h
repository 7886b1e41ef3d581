// A profile has one line of JSON for each launch. time_model.py reads it.
#pragma once

#include <fstream>
#include <iomanip>

#include "grid.h"

constexpr std::array<const char*, COUNTERS> COUNTER_NAMES = {
    "free",    "integer",      "float",           "half",      "convert",   "special",
    "shuffle", "shared",       "global",          "tensor",    "control",   "wavefronts",
    "lines",   "sectors_read", "sectors_written", "macs_fp16", "macs_int8", "dram_sectors"};

inline void append_to_profile(const std::string& path, const Grid& grid, const GridResult& result) {
  std::ofstream file(path, std::ios::app);
  if (!file) {
    throw Fault{CUDA_ERROR_OPERATING_SYSTEM, "cannot write the profile " + path};
  }
  const Kernel& kernel = *grid.kernel;
  const Cycles& cycles = result.critical_path;
  file << std::fixed << std::setprecision(0);
  file << R"({"kernel": )" << std::quoted(kernel.name);
  file << R"(, "ptx": )" << std::quoted(kernel.ptx_path);
  file << R"(, "blocks": )" << grid.blocks();
  file << R"(, "warps": )" << kernel.threads / LANES;
  file << R"(, "registers": )" << kernel.hardware_registers;
  file << R"(, "shared_bytes": )" << grid.shared_bytes;
  file << R"(, "overlapped": )" << grid.overlapped;
  file << R"(, "path": [)" << cycles[0] << ", " << cycles[1] << ", " << cycles[2] << ", "
       << cycles[3] << "]";
  for (int counter = 0; counter < COUNTERS; counter++) {
    file << ", " << std::quoted(COUNTER_NAMES[counter]) << ": " << result.counts[counter];
  }
  file << "}\n";
}
