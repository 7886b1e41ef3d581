// Carries out operations, and advances the clock for them.
#include "operations.h"

#include "api.h"
#include "gpu_clock.h"
#include "profile.h"

namespace {

bool skips_work() {
  return switched_on("SOFTGPU_SKIP_WORK");
}

struct LaunchTime {
  double microseconds;
  bool touched_pinned;
};

// A tuner replays the same launches many times, only to time them. Those that are alike in these
// respects are taken to last as long: kernel, grid, overlap, and a pointer to pinned memory.
using LaunchKind = std::tuple<const Kernel*, std::array<u32, 3>, bool, bool>;
std::map<LaunchKind, LaunchTime> remembered_times;

LaunchTime execute_launch(const Grid& grid) {
  std::string profile = text_setting("SOFTGPU_PROFILE");
  RunOptions options{.profiled = !profile.empty(), .sampled = switched_on("SOFTGPU_SAMPLE")};
  if (options.profiled) {
    level2_cache.set_size(board().level2_kib);
  }
  GridResult result = run_grid(grid, options);
  if (options.profiled) {
    append_to_profile(profile, grid, result);
  }
  return {launch_microseconds(grid, result.counts), result.touched_pinned};
}

bool points_to_freed_memory(const Launch& launch) {
  return std::ranges::any_of(launch.pointers,
                             [](u64 pointer) { return !allocations.find(pointer); });
}

void perform_launch(const Launch& launch, bool timed) {
  const Grid& grid = launch.grid;
  if (skips_work()) {
    advance_clock(launch_microseconds(grid, Counts{}));
    return;
  }
  LaunchKind kind{grid.kernel, grid.size, grid.overlapped, launch.points_to_pinned};
  // A launch on freed memory always runs, so that it faults.
  bool skipped = timed && remembered_times.contains(kind) && !points_to_freed_memory(launch);
  if (!skipped) {
    remembered_times.insert_or_assign(kind, execute_launch(grid));
  }
  LaunchTime time = remembered_times.at(kind);
  double slowdown = time.touched_pinned ? number_setting("SOFTGPU_MAPPED_SLOWDOWN", 1) : 1;
  advance_clock(time.microseconds * slowdown);
}

void require_still_allocated(u64 address, u64 bytes) {
  require(allocations.find(address, bytes), CUDA_ERROR_ILLEGAL_ADDRESS,
          "a graph uses memory that has been freed");
}

void perform_copy(const Copy& copy) {
  for (const CopyEnd& end : {copy.target, copy.source}) {
    if (end.residence != Residence::PAGEABLE) {
      require_still_allocated(end.address, copy.bytes);
    }
  }
  if (!skips_work()) {
    const void* source =
        copy.staged ? copy.staged->data() : reinterpret_cast<char*>(copy.source.address);
    memmove(reinterpret_cast<void*>(copy.target.address), source, copy.bytes);
  }
  advance_clock(copy_microseconds(copy.bytes));
}

void perform_fill(const Fill& fill) {
  require_still_allocated(fill.address, fill.bytes);
  if (!skips_work()) {
    memset(reinterpret_cast<void*>(fill.address), fill.value, fill.bytes);
  }
  advance_clock(copy_microseconds(fill.bytes));
}

// The function may need Python's GIL, whose holder may be waiting for the driver's lock.
void perform_host_call(const HostCall& call) {
  in_host_function = true;
  driver_lock.unlock();
  call.function(call.argument);
  driver_lock.lock();
  in_host_function = false;
}

}  // namespace

void perform(const Operation& operation, bool timed) {
  require_no_earlier_fault();  // another thread's, while a host function ran
  if (auto* launch = std::get_if<Launch>(&operation)) {
    perform_launch(*launch, timed);
  } else if (auto* copy = std::get_if<Copy>(&operation)) {
    perform_copy(*copy);
  } else if (auto* fill = std::get_if<Fill>(&operation)) {
    perform_fill(*fill);
  } else {
    perform_host_call(std::get<HostCall>(operation));
  }
}
