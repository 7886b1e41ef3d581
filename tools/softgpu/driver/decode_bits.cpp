// The rules for instructions that rearrange bits.
#include "decode.h"

namespace {

// PTX defines shifts by a value's whole width and more, which C++ does not.
template <class Value>
Value shifted_left(Value value, u32 count) {
  return count < BITS<Value> ? Wrapping<Value>(value) << count : 0;
}

template <class Value>
Value shifted_right(Value value, u32 count) {
  return count < BITS<Value> ? value >> count : value >> (BITS<Value> - 1) >> 1;
}

// The field goes to the top and back, which extends its sign if the type has one.
template <class Value>
Value extracted_field(Value value, u32 position, u32 length) {
  if (length == 0) {
    return 0;
  }
  u32 spare_bits = BITS<Value> - length;
  return Value(Wrapping<Value>(value >> position) << spare_bits) >> spare_bits;
}

template <class Value>
Value with_field(Value field, Value base, u32 position, u32 length) {
  Value mask = shifted_left<Value>(~shifted_left<Value>(~Value(), u8(length)), u8(position));
  return (base & ~mask) | (shifted_left(field, u8(position)) & mask);
}

template <class Value>
Execute shift_or_field(const std::string& opcode) {
  if (opcode == "shl") {
    return lanewise<Value, Value, u32>([](auto... operands) { return shifted_left(operands...); });
  }
  if (opcode == "shr") {
    return lanewise<Value, Value, u32>([](auto... operands) { return shifted_right(operands...); });
  }
  if (opcode == "bfe") {
    return lanewise<Value, Value, u32, u32>(
        [](auto... operands) { return extracted_field(operands...); });
  }
  return lanewise<Value, Value, Value, u32, u32>(
      [](auto... operands) { return with_field(operands...); });
}

// Each nibble of the selector picks one of eight bytes. Its top bit asks for that byte's sign.
Execute permute_bytes() {
  return lanewise<u32, u32, u32, u32>([](u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int position = 0; position < 4; position++) {
      u32 nibble = selector >> 4 * position;
      u8 byte = (u64(high) << 32 | low) >> 8 * (nibble & 7);
      result |= u32(nibble & 8 ? u8(s8(byte) >> 7) : byte) << 8 * position;
    }
    return result;
  });
}

// Bit 4a + 2b + c of the truth table is the result for the bits a, b and c.
Execute look_up_bits() {
  return lanewise<u32, u32, u32, u32, u32>([](u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; row++) {
      u32 matching = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      result |= table >> row & 1 ? matching : 0;
    }
    return result;
  });
}

template <bool LEFT>
Execute funnel_shift() {
  return lanewise<u32, u32, u32, u32>([](u32 low, u32 high, u32 count) {
    u64 joined = u64(high) << 32 | low;
    return LEFT ? joined << (count & 31) >> 32 : joined >> (count & 31);
  });
}

}  // namespace

Execute decode_bits(Statement& statement) {
  const std::string& opcode = statement.opcode();
  if (statement.words == Words{"prmt", "b32"}) {
    return permute_bytes();
  }
  if (statement.words == Words{"lop3", "b32"}) {
    return look_up_bits();
  }
  if (opcode == "shf" && statement.has("wrap")) {
    return statement.has("l") ? funnel_shift<true>() : funnel_shift<false>();
  }
  if (!statement.has_any({"shl", "shr", "bfe", "bfi"})) {
    return nullptr;
  }
  return for_integer_type(statement.type(),
                          [&]<class Value>(Value) { return shift_or_field<Value>(opcode); });
}
