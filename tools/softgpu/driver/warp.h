// The state of a running block and its warps, and the checks on every address that they use.
#pragma once

#include <array>
#include <deque>
#include <unordered_set>

#include "allocations.h"
#include "kernel.h"

using Counts = std::array<u64, COUNTERS>;

struct Block {
  std::vector<u8> shared_memory;
  std::vector<u32> tensor_memory;
  int tensor_columns = 0;  // that are allocated
  std::unordered_set<u64> level1_sectors;

  // The blocks of a launch take turns in one Block, and these last through all of them.
  bool overlapped = false;  // it may start before the launch ahead of it has ended
  bool profiled = false;    // traffic is counted only then, since that is slow
  bool touched_pinned = false;
  Counts counts{};
};

// One lane's cp.async, which has been read but not yet written.
struct PendingCopy {
  u32 target;
  u32 bytes;
  std::array<u8, 16> data;
};

// Lanes that took a branch which others did not, and where they wait.
struct ParkedLanes {
  int program_counter;
  u32 lanes;
};

struct Warp {
  enum State { RUNNING, AT_BARRIER, DONE };

  Block* block;
  std::vector<Slot> registers;
  int index = 0;  // in the block
  State state = RUNNING;
  int program_counter = 0;
  u32 active = 0;  // the lanes that are at the program counter
  u32 mask = 0;    // those of them whose predicate holds
  std::vector<ParkedLanes> parked;
  std::deque<std::vector<PendingCopy>> copy_groups;  // the last is not committed yet
  Allocation* recent_allocation = nullptr;           // saves most look-ups
  int extra_cycles = 0;                              // the present instruction's, for its traffic
  bool waited_for_grid = false;                      // has passed griddepcontrol.wait
  bool yields = false;                               // spins at an mbarrier, so others should run

  // A register's 32 values.
  template <class Value = u32>
  BitsOf<Value>* lanes(int slot) {
    return reinterpret_cast<BitsOf<Value>*>(&registers[slot]);
  }
};

inline bool has_lane(u32 mask, int lane) {
  return mask >> lane & 1;
}

// For a loop over the lanes of a mask: `for (int lane : LanesOf{mask})`.
struct LanesOf {
  u32 remaining;

  LanesOf begin() const {
    return *this;
  }
  LanesOf end() const {
    return {0};
  }
  int operator*() const {
    return std::countr_zero(remaining);
  }
  void operator++() {
    remaining &= remaining - 1;
  }
  bool operator==(const LanesOf&) const = default;
};

inline void look_up_allocation(Warp& warp, u64 address, int bytes) {
  warp.recent_allocation = allocations.find(address, bytes);
  require(warp.recent_allocation, CUDA_ERROR_ILLEGAL_ADDRESS,
          "global address outside every allocation");
  warp.block->touched_pinned |= warp.recent_allocation->pinned;
}

inline u8* checked_global(Warp& warp, u64 address, int bytes, bool writes) {
  if (address & (bytes - 1)) {
    throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned global address"};
  }
  if (!warp.recent_allocation || !warp.recent_allocation->holds(address, bytes)) {
    look_up_allocation(warp, address, bytes);
  }
  Allocation& allocation = *warp.recent_allocation;
  bool races = warp.block->overlapped && !warp.waited_for_grid;
  if (races && (writes || allocation.written_by_kernel)) {
    throw Fault{CUDA_ERROR_LAUNCH_FAILED,
                "touches memory that kernels write, before griddepcontrol.wait"};
  }
  allocation.written_by_kernel |= writes;
  return reinterpret_cast<u8*>(address);
}

inline u8* checked_shared(Warp& warp, u32 address, int bytes) {
  if (address & (bytes - 1)) {
    throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned shared address"};
  }
  if (u64(address) + bytes > warp.block->shared_memory.size()) {
    throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "shared address past the launch's size"};
  }
  return &warp.block->shared_memory[address];
}

// For an instruction whose first input is an address in shared memory.
inline u8* shared_operand(Warp& warp, const Instruction& instruction, int lane, int bytes) {
  return checked_shared(warp, warp.lanes(instruction.inputs[0])[lane] + instruction.offset, bytes);
}
