// The rules for integer arithmetic and logic.
#include "decode.h"

namespace {

// The type of twice as many bits, and at least 32.
template <class Value, class Signed, class Unsigned>
using SignedLike = std::conditional_t<std::is_signed_v<Value>, Signed, Unsigned>;
template <class Value>
using Wide = std::conditional_t<sizeof(Value) == 8, SignedLike<Value, __int128, unsigned __int128>,
                                std::conditional_t<sizeof(Value) == 4, SignedLike<Value, s64, u64>,
                                                   SignedLike<Value, s32, u32>>>;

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

}  // namespace

Execute decode_integer(Statement& statement) {
  const std::string& opcode = statement.opcode();
  const std::string& type = statement.type();
  if (statement.has_any({"sat", "cc", "relu"})) {
    return nullptr;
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
