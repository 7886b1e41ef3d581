// Counts what loads and stores cost: sectors in the caches, and wavefronts in shared memory.
// The time model is fitted to these counts, so only new timings from hardware may change them.
#pragma once

#include <algorithm>

#include "warp.h"

constexpr int SECTOR_BYTES = 32;
constexpr int LINE_BYTES = 128;

// An 8-way LRU cache of sectors, which lasts from launch to launch.
class Level2Cache {
 public:
  void set_size(int kib) {
    sets_.resize(kib * 1024 / (WAYS * SECTOR_BYTES));
  }

  // Returns how many sectors move to or from DRAM. A write that misses fetches nothing.
  int access(u64 sector, bool writes) {
    Set& set = sets_[(sector * HASH_MULTIPLIER >> 32) % sets_.size()];
    int way = 0;
    while (way < WAYS - 1 && set[way].sector != sector) {
      way++;
    }
    bool hit = set[way].sector == sector;
    bool was_dirty = set[way].dirty;
    std::rotate(set.begin(), set.begin() + way, set.begin() + way + 1);
    set[0] = {sector, writes || (hit && was_dirty)};
    return hit ? 0 : int(!writes) + int(was_dirty);
  }

 private:
  static constexpr int WAYS = 8;
  static constexpr u64 HASH_MULTIPLIER = 0x9E3779B97F4A7C15;
  struct Entry {
    u64 sector : 63;
    u64 dirty : 1;
  };
  using Set = std::array<Entry, WAYS>;  // the most recently used comes first

  std::vector<Set> sets_;
};

inline Level2Cache level2_cache;

enum class Access { LOAD, LOAD_PAST_LEVEL1, STORE };

inline void count_global(Warp& warp, const u64* addresses, s64 offset, u32 mask, Access access) {
  Block& block = *warp.block;
  if (!block.profiled) {
    return;
  }
  u64 sectors[LANES];
  int count = 0;
  for (int lane : LanesOf{mask}) {
    sectors[count++] = (addresses[lane] + offset) / SECTOR_BYTES;
  }
  std::sort(sectors, sectors + count);
  count = std::unique(sectors, sectors + count) - sectors;

  constexpr int LINE_SECTORS = LINE_BYTES / SECTOR_BYTES;
  bool writes = access == Access::STORE;
  int lines = 0;
  for (int at = 0; at < count; at++) {
    if (at == 0 || sectors[at] / LINE_SECTORS != sectors[at - 1] / LINE_SECTORS) {
      lines++;
    }
    bool in_level1 = access == Access::LOAD && !block.level1_sectors.insert(sectors[at]).second;
    if (in_level1) {
      continue;
    }
    block.counts[DRAM_SECTORS] += level2_cache.access(sectors[at], writes);
    block.counts[writes ? SECTORS_WRITTEN : SECTORS_READ]++;
  }
  block.counts[LINES] += lines;
  warp.extra_cycles += lines;
}

// Lanes are served 128 bytes at a time, and different words of one bank one after another.
inline void count_shared(Warp& warp, const u32* addresses, s64 offset, u32 mask, int bytes) {
  if (!warp.block->profiled) {
    return;
  }
  int word_bytes = std::max(bytes, 4);
  int banks = LINE_BYTES / word_bytes;  // as many lanes are served together
  int wavefronts = 0;
  for (int first = 0; first < LANES; first += banks) {
    u32 words[LANES];
    int distinct = 0;
    int words_in_bank[LANES] = {};
    int most_in_a_bank = 0;
    for (int lane = first; lane < first + banks; lane++) {
      u32 word = (addresses[lane] + offset) / word_bytes;
      if (has_lane(mask, lane) && std::find(words, words + distinct, word) == words + distinct) {
        words[distinct++] = word;
        most_in_a_bank = std::max(most_in_a_bank, ++words_in_bank[word % banks]);
      }
    }
    wavefronts += most_in_a_bank;
  }
  warp.block->counts[WAVEFRONTS] += wavefronts;
  warp.extra_cycles += wavefronts;
}
