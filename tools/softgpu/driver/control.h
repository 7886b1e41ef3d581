// Branches, barriers and waits.
#pragma once

#include "warp.h"

inline void do_nothing(Warp&, const Instruction&) {}

inline void branch(Warp& warp, const Instruction& instruction) {
  if (warp.mask == warp.active) {
    warp.program_counter = instruction.target;
  } else {
    warp.parked.push_back({instruction.target, warp.mask});
    warp.active &= ~warp.mask;
  }
}

inline void end_lanes(Warp& warp, const Instruction&) {
  warp.active &= ~warp.mask;
}

inline void elect_lane(Warp& warp, const Instruction& instruction) {
  int elected = std::countr_zero(warp.mask);
  for (int lane : LanesOf{warp.mask}) {
    warp.lanes(instruction.outputs[0])[lane] = lane == elected;
  }
}

inline void wait_at_barrier(Warp& warp, const Instruction&) {
  warp.state = Warp::AT_BARRIER;
}

inline void await_grid(Warp& warp, const Instruction&) {
  warp.waited_for_grid = true;
}

// Products are done as they are issued. Only the critical path takes note of this wait.
inline void await_products(Warp&, const Instruction&) {}

struct Mbarrier {
  u16 expected;
  u16 pending;
  u32 phase;
};

inline Mbarrier& mbarrier_of(Warp& warp, const Instruction& instruction, int lane) {
  return *reinterpret_cast<Mbarrier*>(shared_operand(warp, instruction, lane, sizeof(Mbarrier)));
}

inline void start_mbarrier(Warp& warp, const Instruction& instruction) {
  for (int lane : LanesOf{warp.mask}) {
    u16 arrivals = warp.lanes(instruction.inputs[1])[lane];
    mbarrier_of(warp, instruction, lane) = {.expected = arrivals, .pending = arrivals, .phase = 0};
  }
}

inline void arrive_at_mbarrier(Warp& warp, const Instruction& instruction) {
  for (int lane : LanesOf{warp.mask}) {
    Mbarrier& barrier = mbarrier_of(warp, instruction, lane);
    barrier.pending--;
    if (barrier.pending == 0) {
      barrier.pending = barrier.expected;
      barrier.phase++;
    }
  }
}

inline void try_mbarrier(Warp& warp, const Instruction& instruction) {
  for (int lane : LanesOf{warp.mask}) {
    u32 awaited_parity = warp.lanes(instruction.inputs[1])[lane];
    bool passed = (mbarrier_of(warp, instruction, lane).phase ^ awaited_parity) & 1;
    warp.lanes(instruction.outputs[0])[lane] = passed;
    warp.yields |= !passed;
  }
}
