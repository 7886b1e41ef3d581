// The longest chain of dependences in a warp, if each stretch between branches is scheduled
// ideally. The time model is fitted to it, so only new timings from hardware may change it.
#pragma once

#include "control.h"
#include "transfers.h"

// A time in cycles, for each of four latencies of global memory. The model interpolates.
using Cycles = float __attribute__((vector_size(16)));

inline Cycles later(Cycles a, Cycles b) {
  return a > b ? a : b;
}

class CriticalPath {
 public:
  explicit CriticalPath(size_t slots) : ready_(slots) {}

  void add(const Instruction& instruction, int extra_cycles) {
    Cycles start = earliest_start(instruction);
    issued_ += COSTS[instruction.unit].issue + extra_cycles;
    last_start_ = later(last_start_, start);
    Cycles done = finish(instruction, start, extra_cycles);
    for (int slot : instruction.outputs) {
      ready_[slot] = done;
    }
    follow_waits(instruction, start, done);
  }

  Cycles length() const {
    return later(issued_, last_start_);
  }

  // Nothing that follows may start before `time`, nor before what came earlier has issued.
  void stall_until(Cycles time) {
    floor_ = later(time, length());
    issued_ = floor_;
    last_start_ = floor_;
  }

 private:
  struct Cost {
    float issue;
    float latency;
  };
  static constexpr Cost COSTS[] = {
      {0, 0},    // FREE
      {1.2, 4},  // INTEGER
      {1, 4},    // FLOAT
      {1.5, 6},  // HALF
      {4, 12},   // CONVERT
      {4, 20},   // SPECIAL
      {2, 24},   // SHUFFLE
      {1, 28},   // SHARED
      {2, 30},   // GLOBAL
      {0, 25},   // TENSOR
      {1, 0},    // CONTROL
  };
  static constexpr Cycles MEMORY_LATENCIES = {0, 300, 600, 1200};
  static constexpr float ASYNC_PRODUCT_LATENCY = 60;
  static constexpr float BRANCH_LATENCY = 10;
  static constexpr size_t MMA_OUTPUTS = 4;

  Cycles earliest_start(const Instruction& instruction) const {
    Cycles start = floor_;
    if (instruction.guard != NO_SLOT) {
      start = later(start, ready_[instruction.guard]);
    }
    for (int slot : instruction.inputs) {
      start = later(start, ready_[slot]);
    }
    return start;
  }

  Cycles finish(const Instruction& instruction, Cycles start, float extra_cycles) {
    // The products of wgmma and tcgen05 run one after another, beside the warp.
    if (instruction.unit == TENSOR && instruction.outputs.size() != MMA_OUTPUTS) {
      products_done_ = later(start + ASYNC_PRODUCT_LATENCY, products_done_) + extra_cycles;
      return products_done_;
    }
    Cycles done = start + COSTS[instruction.unit].latency + extra_cycles;
    return instruction.unit == GLOBAL ? done + MEMORY_LATENCIES : done;
  }

  void follow_waits(const Instruction& instruction, Cycles start, Cycles done) {
    if (instruction.execute == copy_async) {
      copy_groups_done_.back() = later(copy_groups_done_.back(), done);
    } else if (instruction.execute == commit_copies) {
      copy_groups_done_.emplace_back();
    } else if (instruction.execute == await_copies) {
      while (int(copy_groups_done_.size()) > instruction.immediate + 1) {
        stall_until(copy_groups_done_.front());
        copy_groups_done_.pop_front();
      }
    } else if (instruction.execute == await_products && instruction.immediate == 0) {
      stall_until(products_done_);
    } else if (instruction.execute == branch) {
      stall_until(start + BRANCH_LATENCY);
    }
  }

  std::vector<Cycles> ready_;  // when each slot has its value
  std::deque<Cycles> copy_groups_done_{Cycles{}};
  Cycles floor_{};   // the end of the last stall
  Cycles issued_{};  // if the instructions had issued back to back since then
  Cycles last_start_{};
  Cycles products_done_{};
};
