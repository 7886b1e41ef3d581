// Device memory and pinned host memory. Both are the process's own memory, at their own address.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "fault.h"
#include "numbers.h"

struct Allocation {
  u64 start;
  u64 size;
  bool pinned;
  bool written_by_kernel = false;

  bool holds(u64 address, u64 bytes) const {
    return address >= start && bytes <= size && address - start <= size - bytes;
  }
};

// No address is given out twice, so a pointer to freed memory always faults. Every run has the same
// addresses too, and with them the same traffic in the cache.
class Allocations {
 public:
  u64 allocate(u64 bytes, bool pinned) {
    void* memory = mmap(reinterpret_cast<void*>(next_address_), bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY, "the host has no more memory");
    memset(memory, POISON, bytes);
    u64 page = getpagesize();
    next_address_ += (bytes / page + 2) * page;  // leaves a gap, for an overrun to fall into
    u64 start = u64(memory);
    by_start_[start] = {start, bytes, pinned};
    bytes_in_use_ += bytes;
    return start;
  }

  void release(u64 start) {
    u64 bytes = by_start_.at(start).size;
    munmap(reinterpret_cast<void*>(start), bytes);
    by_start_.erase(start);
    bytes_in_use_ -= bytes;
  }

  // The allocation that holds the whole range, if there is one.
  Allocation* find(u64 address, u64 bytes = 1) {
    auto after = by_start_.upper_bound(address);
    if (after == by_start_.begin()) {
      return nullptr;
    }
    Allocation& candidate = std::prev(after)->second;
    return candidate.holds(address, bytes) ? &candidate : nullptr;
  }

  // False for pageable memory. True in an allocation, in one that was freed, and between them.
  bool covers(u64 address) const {
    return FIRST_ADDRESS <= address && address < next_address_;
  }

  u64 bytes_in_use() const {
    return bytes_in_use_;
  }

 private:
  static constexpr u64 FIRST_ADDRESS = 0x2000'0000'0000;  // far from all that Linux maps itself
  static constexpr int POISON = 0xCD;

  std::map<u64, Allocation> by_start_;
  u64 next_address_ = FIRST_ADDRESS;
  u64 bytes_in_use_ = 0;
};

inline Allocations allocations;
