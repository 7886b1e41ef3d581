// The rules for integer arithmetic and for operations on bits.
#include "decode.h"

namespace {

// The type of twice as many bits, and at least 32.
template <class Value, class Signed, class Unsigned>
using SignedLike = std::conditional_t<std::is_signed_v<Value>, Signed, Unsigned>;
template <class Value>
using Wide = std::conditional_t<sizeof(Value) == 8, SignedLike<Value, __int128, unsigned __int128>,
                                std::conditional_t<sizeof(Value) == 4, SignedLike<Value, s64, u64>,
                                                   SignedLike<Value, s32, u32>>>;

// Arithmetic that may overflow is done in this type, in which C++ lets it wrap.
template <class Value>
using Wrapping = BitsOf<Value>;

template <class Value>
constexpr u32 BITS = 8 * sizeof(Value);

template <class Value>
Execute multiplication(const Statement& statement) {
  using Word = Wrapping<Value>;
  using Double = Wide<Value>;
  bool adds = statement.opcode() == "mad";
  if constexpr (BITS<Value> < 64) {
    if (statement.has("wide") && adds) {
      return lanewise<Double, Value, Value, Double>(
          [](Double a, Double b, Double c) { return a * b + c; });
    }
    if (statement.has("wide")) {
      return lanewise<Double, Value, Value>([](Double a, Double b) { return a * b; });
    }
  }
  if (statement.has("hi") && !adds) {
    return lanewise<Value, Value, Value>([](Double a, Double b) { return a * b >> BITS<Value>; });
  }
  if (!statement.has("lo")) {
    return nullptr;
  }
  if (adds) {
    return lanewise<Value, Word, Word, Word>([](Word a, Word b, Word c) { return a * b + c; });
  }
  return lanewise<Value, Word, Word>([](Word a, Word b) { return a * b; });
}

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

template <class Value>
Execute unary_integer(const Statement& statement) {
  const std::string& opcode = statement.opcode();
  auto rule = [](auto function) { return lanewise<Value, Value>(function); };
  if (opcode == "not" && statement.has("pred")) {
    return rule([](Value a) { return !a; });
  }
  if (opcode == "not") {
    return rule([](Value a) { return ~a; });
  }
  if (opcode == "neg") {
    return rule([](Wrapping<Value> a) { return -a; });
  }
  if (opcode == "abs") {
    return rule([](Value a) { return a < 0 ? -Wrapping<Value>(a) : a; });
  }
  return nullptr;
}

template <class Value>
Execute binary_integer(const std::string& opcode) {
  using Word = Wrapping<Value>;
  auto rule = [](auto function) { return lanewise<Value, Value, Value>(function); };
  if (opcode == "add") {
    return rule([](Word a, Word b) { return a + b; });
  }
  if (opcode == "sub") {
    return rule([](Word a, Word b) { return a - b; });
  }
  if (opcode == "and") {
    return rule([](Value a, Value b) { return a & b; });
  }
  if (opcode == "or") {
    return rule([](Value a, Value b) { return a | b; });
  }
  if (opcode == "xor") {
    return rule([](Value a, Value b) { return a ^ b; });
  }
  if (opcode == "min") {
    return rule([](Value a, Value b) { return a < b ? a : b; });
  }
  if (opcode == "max") {
    return rule([](Value a, Value b) { return a > b ? a : b; });
  }
  // Masked lanes are computed too, so no operands may make the CPU trap.
  if (opcode == "div") {
    return rule([](Wide<Value> a, Value b) { return b ? a / b : -1; });
  }
  if (opcode == "rem") {
    return rule([](Wide<Value> a, Value b) { return b ? a % b : -1; });
  }
  return nullptr;
}

template <class Value>
Execute scalar_integer(const Statement& statement) {
  if constexpr (BITS<Value> == 8) {
    return nullptr;  // PTX only loads, stores and converts bytes
  } else {
    if (statement.has_any({"mul", "mad"})) {
      return multiplication<Value>(statement);
    }
    if (statement.has_any({"shl", "shr", "bfe", "bfi"})) {
      return shift_or_field<Value>(statement.opcode());
    }
    size_t inputs = statement.instruction.inputs.size();
    if (inputs == 1) {
      return unary_integer<Value>(statement);
    }
    return inputs == 2 ? binary_integer<Value>(statement.opcode()) : nullptr;
  }
}

// s16x2 and u16x2.
template <class Part>
Execute paired_integer(const std::string& opcode) {
  auto rule = []<class Function>(Function) {
    return lanewise<u32, u32, u32>([](u32 a, u32 b) {
      u16 low = Function()(Part(a), Part(b));
      u16 high = Function()(Part(a >> 16), Part(b >> 16));
      return u32(high) << 16 | low;
    });
  };
  if (opcode == "add") {
    return rule([](Part a, Part b) { return a + b; });
  }
  if (opcode == "min") {
    return rule([](Part a, Part b) { return a < b ? a : b; });
  }
  if (opcode == "max") {
    return rule([](Part a, Part b) { return a > b ? a : b; });
  }
  return nullptr;
}

// The parts of a, times as many bytes of b from FIRST_BYTE on, plus c.
template <class APart, class BPart, int FIRST_BYTE>
Execute dot_product() {
  return lanewise<u32, u32, u32, u32>([](u32 a, u32 b, u32 sum) {
    for (u32 part = 0; part < 32 / BITS<APart>; part++) {
      sum += APart(a >> BITS<APart> * part) * BPart(b >> 8 * (FIRST_BYTE + part));
    }
    return sum;
  });
}

template <class UnsignedPart, int FIRST_BYTE>
Execute choose_dot_product(const Statement& statement) {
  using SignedPart = std::make_signed_t<UnsignedPart>;
  bool b_signed = statement.type() == "s32";
  if (statement.type_before_last() == "s32") {
    return b_signed ? dot_product<SignedPart, s8, FIRST_BYTE>()
                    : dot_product<SignedPart, u8, FIRST_BYTE>();
  }
  return b_signed ? dot_product<UnsignedPart, s8, FIRST_BYTE>()
                  : dot_product<UnsignedPart, u8, FIRST_BYTE>();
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

Execute decode_integer(Statement& statement) {
  const std::string& opcode = statement.opcode();
  const std::string& type = statement.type();
  if (statement.has_any({"sat", "cc", "relu"})) {
    return nullptr;
  }
  if (statement.words == Words{"prmt", "b32"}) {
    return permute_bytes();
  }
  if (statement.words == Words{"lop3", "b32"}) {
    return look_up_bits();
  }
  if (opcode == "shf" && statement.has("wrap")) {
    return statement.has("l") ? funnel_shift<true>() : funnel_shift<false>();
  }
  if (opcode == "dp4a") {
    return choose_dot_product<u8, 0>(statement);
  }
  if (opcode == "dp2a" && statement.has("lo")) {
    return choose_dot_product<u16, 0>(statement);
  }
  if (opcode == "dp2a") {
    return choose_dot_product<u16, 2>(statement);
  }
  if (type == "s16x2") {
    return paired_integer<s16>(opcode);
  }
  if (type == "u16x2") {
    return paired_integer<u16>(opcode);
  }
  return for_integer_type(type,
                          [&]<class Value>(Value) { return scalar_integer<Value>(statement); });
}
