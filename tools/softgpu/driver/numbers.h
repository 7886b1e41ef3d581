// PTX's types, and the conversions between them and a register's bits.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

inline const std::vector<float> ALL_HALVES = [] {
  std::vector<float> values(1 << 16);
  for (size_t bits = 0; bits < values.size(); bits++) {
    values[bits] = std::bit_cast<_Float16>(u16(bits));
  }
  return values;
}();

// Reads the low 16 bits.
inline float from_half(u32 bits) {
  return ALL_HALVES[u16(bits)];
}

inline u32 to_half(float value) {
  return std::bit_cast<u16>(_Float16(value));
}

inline float as_float(u32 bits) {
  return std::bit_cast<float>(bits);
}

inline u32 as_bits(float value) {
  return std::bit_cast<u32>(value);
}

// Rounds toward zero and clamps. NaN gives zero.
template <class Integer>
Integer saturated(float value) {
  using Limits = std::numeric_limits<Integer>;
  if (value != value) {
    return 0;
  }
  if (value >= float(Limits::max())) {
    return Limits::max();
  }
  if (value <= float(Limits::min())) {
    return Limits::min();
  }
  return Integer(value);
}

// NaN stays NaN.
inline float relu(float value) {
  return value <= 0 ? 0.0f : value;
}
