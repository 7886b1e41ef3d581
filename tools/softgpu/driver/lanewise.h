// Turns a function of one lane's values into an instruction for a whole warp.
#pragma once

#include <string>
#include <tuple>
#include <utility>

#include "warp.h"

// Arithmetic that may overflow is done in this type, in which C++ lets it wrap.
template <class Value>
using Wrapping = BitsOf<Value>;

template <class Value>
constexpr u32 BITS = 8 * sizeof(Value);

// A value narrower than 32 bits is cut as it is read, so a register's upper bits do not matter.
template <class Value>
Value from_bits(BitsOf<Value> bits) {
  if constexpr (std::is_same_v<Value, float>) {
    return as_float(bits);
  } else {
    return Value(bits);
  }
}

template <class Value>
BitsOf<Value> to_bits(Value value) {
  if constexpr (std::is_same_v<Value, float>) {
    return as_bits(value);
  } else {
    return value;
  }
}

template <class Bits>
void write_masked(Bits* output, const Bits* results, u32 mask) {
  if (mask == ALL_LANES) {
    memcpy(output, results, LANES * sizeof(Bits));
    return;
  }
  for (int lane = 0; lane < LANES; lane++) {
    if (has_lane(mask, lane)) {
      output[lane] = results[lane];
    }
  }
}

// Every lane is computed, masked or not, so that the compiler can vectorise the loop.
template <class Function, class Result, class... Sources, size_t... POSITIONS>
void apply_to_lanes(Warp& warp, const Instruction& instruction, std::index_sequence<POSITIONS...>) {
  std::tuple inputs{warp.lanes<Sources>(instruction.inputs[POSITIONS])...};
  BitsOf<Result> results[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    results[lane] =
        to_bits<Result>(Function()(from_bits<Sources>(std::get<POSITIONS>(inputs)[lane])...));
  }
  write_masked(warp.lanes<Result>(instruction.outputs[0]), results, warp.mask);
}

// The function must capture nothing, since only its type is kept.
template <class Result, class... Sources, class Function>
Execute lanewise(Function) {
  return [](Warp& warp, const Instruction& instruction) {
    apply_to_lanes<Function, Result, Sources...>(warp, instruction,
                                                 std::index_sequence_for<Sources...>());
  };
}

// Repeats a type once for each member of a pack.
template <class Type, class>
using Repeat = Type;

// A function of floats, on PTX's f32, f16 or a pair of either. `Floats` has one for each operand.
template <class... Floats, class Function>
Execute floatwise(const std::string& type, Function function) {
  if (type == "f32") {
    return lanewise<float, Floats...>(function);
  }
  if (type == "f16") {
    return lanewise<u32, Repeat<u32, Floats>...>(
        [](auto... halves) { return to_half(Function()(from_half(halves)...)); });
  }
  if (type == "f16x2") {
    return lanewise<u32, Repeat<u32, Floats>...>([](auto... pairs) {
      u32 low = to_half(Function()(from_half(pairs)...));
      u32 high = to_half(Function()(from_half(pairs >> 16)...));
      return high << 16 | low;
    });
  }
  if (type == "f32x2") {
    return lanewise<u64, Repeat<u64, Floats>...>([](auto... pairs) {
      u64 low = as_bits(Function()(as_float(pairs)...));
      u64 high = as_bits(Function()(as_float(pairs >> 32)...));
      return high << 32 | low;
    });
  }
  return nullptr;
}

// Calls `choose` with a value of the C++ type for a PTX integer type, such as s16 or b32.
template <class Chooser>
Execute for_integer_type(const std::string& type, Chooser choose) {
  if (type == "u8" || type == "b8") {
    return choose(u8());
  }
  if (type == "u16" || type == "b16") {
    return choose(u16());
  }
  if (type == "u32" || type == "b32" || type == "pred") {
    return choose(u32());
  }
  if (type == "u64" || type == "b64") {
    return choose(u64());
  }
  if (type == "s8") {
    return choose(s8());
  }
  if (type == "s16") {
    return choose(s16());
  }
  if (type == "s32") {
    return choose(s32());
  }
  if (type == "s64") {
    return choose(s64());
  }
  return nullptr;
}

// For instructions that only move a value, to which an f32 is 32 bits like any other.
inline std::string bits_type(const std::string& type) {
  return type == "f32" ? "b32" : type;
}
