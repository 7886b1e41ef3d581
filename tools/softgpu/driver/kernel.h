// A kernel after decoding: instructions that work on the slots of a register file.
#pragma once

#include <map>
#include <string>
#include <type_traits>
#include <vector>

#include "numbers.h"

constexpr int LANES = 32;
constexpr u32 ALL_LANES = ~0u;

// What is counted. The first are the units that an instruction can occupy, and the rest are work.
enum Counter {
  FREE,  // what ptxas removes, such as a move
  INTEGER,
  FLOAT,
  HALF,
  CONVERT,
  SPECIAL,
  SHUFFLE,
  SHARED,
  GLOBAL,
  TENSOR,
  CONTROL,

  WAVEFRONTS,    // of shared memory
  LINES,         // of 128 bytes, in global memory
  SECTORS_READ,  // of 32 bytes, from the L2 cache
  SECTORS_WRITTEN,
  MACS_FP16,
  MACS_INT8,
  DRAM_SECTORS,
  COUNTERS
};

struct Warp;
struct Instruction;

// Carries out an instruction, for the lanes in the warp's mask.
using Execute = void (*)(Warp&, const Instruction&);

constexpr int NO_SLOT = -1;

struct Instruction {
  Execute execute = nullptr;
  std::vector<int> outputs;  // slots
  std::vector<int> inputs;
  int guard = NO_SLOT;  // the predicate
  bool guard_negated = false;
  int target = 0;     // where a branch goes
  int immediate = 0;  // a size or a count that is written into the instruction
  int flags = 0;      // each kind of instruction has its own
  s64 offset = 0;     // added to the address
  s64 second_offset = 0;
  Counter unit = INTEGER;
  std::string text;  // for messages
};

// A 64-bit register takes two slots. Anything narrower than 32 bits takes a whole lane.
struct alignas(64) Slot {
  u32 lanes[LANES];
};

template <class Value>
using BitsOf = std::conditional_t<sizeof(Value) == 8, u64, u32>;

struct Parameter {
  int slot;
  int bytes;
};

struct Kernel {
  std::string name;
  std::string ptx_path;
  int sm = 0;
  int threads = 0;
  int hardware_registers = 0;  // of a thread, as ptxas allotted them
  std::vector<Instruction> code;
  std::vector<Parameter> parameters;
  std::vector<Slot> initial_registers;  // a constant is a register that nothing writes
  std::map<std::string, int> slots;     // by the register's name

  int find_slot(const std::string& register_name) const {
    auto found = slots.find(register_name);
    return found == slots.end() ? NO_SLOT : found->second;
  }
};
