// Blocks run one after another. In a block, each warp in turn runs up to its next barrier.
#include "grid.h"

namespace {

constexpr int MOST_SPINS = 10000;  // at an mbarrier, before it is taken for a deadlock
constexpr float BARRIER_CYCLES = 20;

// The lanes that are furthest behind run next, so that lanes which have parted meet again.
void reconverge(Warp& warp) {
  if (warp.active) {
    warp.parked.push_back({warp.program_counter, warp.active});
  }
  warp.program_counter =
      std::ranges::min(warp.parked, {}, &ParkedLanes::program_counter).program_counter;
  auto is_due = [&](ParkedLanes group) { return group.program_counter == warp.program_counter; };
  warp.active = 0;
  for (ParkedLanes group : warp.parked) {
    if (is_due(group)) {
      warp.active |= group.lanes;
    }
  }
  std::erase_if(warp.parked, is_due);
}

u32 lanes_passing_guard(Warp& warp, const Instruction& instruction) {
  if (instruction.guard == NO_SLOT) {
    return ALL_LANES;
  }
  const u32* predicates = warp.lanes(instruction.guard);
  u32 holding = 0;
  for (int lane = 0; lane < LANES; lane++) {
    holding |= u32(predicates[lane] != 0) << lane;
  }
  return instruction.guard_negated ? ~holding : holding;
}

// Until the warp ends, reaches a barrier or yields. `path` may be null.
void run_warp(const Kernel& kernel, Warp& warp, CriticalPath* path) {
  warp.yields = false;
  while (warp.state == Warp::RUNNING && !warp.yields) {
    if (!warp.parked.empty()) {
      reconverge(warp);
    } else if (!warp.active) {
      warp.state = Warp::DONE;
      return;
    }
    const Instruction& instruction = kernel.code[warp.program_counter++];
    warp.block->counts[instruction.unit]++;
    warp.mask = warp.active & lanes_passing_guard(warp, instruction);
    warp.extra_cycles = 0;
    try {
      if (warp.mask) {
        instruction.execute(warp, instruction);
      }
    } catch (Fault& fault) {
      fault.reason += ", in " + kernel.name + " at: " + instruction.text;
      throw;
    }
    if (path) {
      path->add(instruction, warp.extra_cycles);
    }
  }
}

class GridRunner {
 public:
  GridRunner(const Grid& grid, RunOptions options)
      : grid_(grid),
        kernel_(*grid.kernel),
        options_(options),
        block_{.overlapped = grid.overlapped, .profiled = options.profiled},
        warps_(kernel_.threads / LANES, Warp{&block_, kernel_.initial_registers}) {
    for (size_t index = 0; index < warps_.size(); index++) {
      prepare_warp(index);
    }
  }

  GridResult run() {
    if (options_.sampled) {
      run_block(middle_block());
      for (u64& count : block_.counts) {
        count *= grid_.blocks();
      }
    } else {
      run_every_block();
    }
    return {block_.counts, critical_path_, block_.touched_pinned};
  }

 private:
  u64 middle_block() const {
    auto [x, y, z] = grid_.size;
    return (z / 2 * u64(y) + (y - 1) / 2) * x + (x - 1) / 2;
  }

  void set_register(Warp& warp, const std::string& name, u32 first_value, u32 lane_step = 0) {
    int slot = kernel_.find_slot(name);
    if (slot == NO_SLOT) {
      return;
    }
    for (int lane = 0; lane < LANES; lane++) {
      warp.lanes(slot)[lane] = first_value + lane_step * lane;
    }
  }

  void prepare_warp(int index) {
    Warp& warp = warps_[index];
    warp.index = index;
    set_register(warp, "%tid.x", LANES * index, 1);
    set_register(warp, "%laneid", 0, 1);
    set_register(warp, "%nctaid.x", grid_.size[0]);
    set_register(warp, "%nctaid.y", grid_.size[1]);
    set_register(warp, "%nctaid.z", grid_.size[2]);
    for (size_t at = 0; at < grid_.arguments.size(); at++) {
      std::fill_n(warp.lanes<u64>(kernel_.parameters[at].slot), LANES, grid_.arguments[at]);
    }
  }

  void start_block(u64 number) {
    block_.shared_memory.assign(grid_.shared_bytes, 0xFF);  // NaN in any width
    block_.tensor_memory.clear();
    block_.tensor_columns = 0;
    block_.level1_sectors.clear();
    for (Warp& warp : warps_) {
      set_register(warp, "%ctaid.x", number % grid_.size[0]);
      set_register(warp, "%ctaid.y", number / grid_.size[0] % grid_.size[1]);
      set_register(warp, "%ctaid.z", number / grid_.size[0] / grid_.size[1]);
      warp.state = Warp::RUNNING;
      warp.program_counter = 0;
      warp.active = ALL_LANES;
      warp.waited_for_grid = false;
      warp.copy_groups.assign(1, {});
    }
    paths_.clear();
    if (options_.profiled && number == middle_block()) {
      paths_.assign(warps_.size(), CriticalPath(kernel_.initial_registers.size()));
    }
  }

  bool any_running() const {
    return std::ranges::any_of(warps_,
                               [](const Warp& warp) { return warp.state == Warp::RUNNING; });
  }

  void run_to_barrier(bool backwards) {
    for (int spins = 0; any_running(); spins++) {
      if (spins > MOST_SPINS) {
        throw Fault{CUDA_ERROR_LAUNCH_FAILED, kernel_.name + " waits for ever at an mbarrier"};
      }
      for (size_t turn = 0; turn < warps_.size(); turn++) {
        size_t index = backwards ? warps_.size() - 1 - turn : turn;
        run_warp(kernel_, warps_[index], paths_.empty() ? nullptr : &paths_[index]);
      }
    }
  }

  void release_barrier() {
    for (const CriticalPath& path : paths_) {
      critical_path_ = later(critical_path_, path.length());
    }
    for (CriticalPath& path : paths_) {
      path.stall_until(critical_path_ + BARRIER_CYCLES);
    }
    for (Warp& warp : warps_) {
      if (warp.state == Warp::AT_BARRIER) {
        warp.state = Warp::RUNNING;
      }
    }
  }

  // Odd blocks run their warps in the other order, so that a missing barrier shows.
  void run_block(u64 number) {
    start_block(number);
    while (any_running()) {
      run_to_barrier(number % 2 == 1);
      release_barrier();
    }
  }

  void run_every_block() {
    bool waited = false;
    for (u64 number = 0; number < grid_.blocks(); number++) {
      run_block(number);
      waited |= warps_[0].waited_for_grid;
    }
    if (grid_.overlapped && !waited) {
      throw Fault{CUDA_ERROR_LAUNCH_FAILED,
                  kernel_.name + " overlaps the launch before it, and never waits for it"};
    }
  }

  const Grid& grid_;
  const Kernel& kernel_;
  RunOptions options_;
  Block block_;
  std::vector<Warp> warps_;
  std::vector<CriticalPath> paths_;  // one for each warp, in the block that is measured
  Cycles critical_path_{};
};

}  // namespace

GridResult run_grid(const Grid& grid, RunOptions options) {
  return GridRunner(grid, options).run();
}
