// The rules for cvt.
#include <cmath>

#include "decode.h"

namespace {

Execute round_to_whole(const Statement& statement) {
  const std::string& type = statement.type();
  if (statement.has("rmi")) {
    return floatwise<float>(type, [](float a) { return std::floor(a); });
  }
  if (statement.has("rni")) {
    return floatwise<float>(type, [](float a) { return std::nearbyint(a); });
  }
  if (statement.has("rpi")) {
    return floatwise<float>(type, [](float a) { return std::ceil(a); });
  }
  return nullptr;
}

template <bool RELU>
Execute narrow_to_half(const std::string& to) {
  using Narrow = decltype([](float a) { return to_half(RELU ? relu(a) : a); });
  if (to == "f16") {
    return lanewise<u32, float>(Narrow());
  }
  if (to != "f16x2") {
    return nullptr;
  }
  return lanewise<u32, float, float>(
      [](float high, float low) { return Narrow()(high) << 16 | Narrow()(low); });
}

Execute float_to_float(const Statement& statement, const std::string& to, const std::string& from) {
  if (statement.has_any({"sat", "satfinite", "rz", "rm", "rp"})) {
    return nullptr;
  }
  if (to == from) {
    return round_to_whole(statement);
  }
  if (to == "f32" && from == "f16") {
    return lanewise<float, u32>([](u32 a) { return from_half(a); });
  }
  if (from != "f32") {
    return nullptr;
  }
  return statement.has("relu") ? narrow_to_half<true>(to) : narrow_to_half<false>(to);
}

template <class From>
Execute integer_to_float(const std::string& to) {
  if (to == "f32") {
    return lanewise<float, From>([](From a) { return float(a); });
  }
  if (to == "f16") {
    return lanewise<u32, From>([](From a) { return to_half(a); });
  }
  return nullptr;
}

// These always saturate, with `.sat` or without.
template <class To>
Execute float_to_integer(const Statement& statement, const std::string& from) {
  if (from == "f16" && statement.has("rzi")) {
    return lanewise<To, u32>([](u32 a) { return saturated<To>(from_half(a)); });
  }
  if (from != "f32") {
    return nullptr;
  }
  if (statement.has("rzi")) {
    return lanewise<To, float>([](float a) { return saturated<To>(a); });
  }
  if (statement.has("rni")) {
    return lanewise<To, float>([](float a) { return saturated<To>(std::nearbyint(a)); });
  }
  if (statement.has("rmi")) {
    return lanewise<To, float>([](float a) { return saturated<To>(std::floor(a)); });
  }
  return nullptr;
}

template <class To>
Execute to_integer(const Statement& statement, const std::string& from) {
  if (from.starts_with('f')) {
    return float_to_integer<To>(statement, from);
  }
  if (statement.has("sat")) {
    return nullptr;
  }
  return for_integer_type(
      from, []<class From>(From) { return lanewise<To, From>([](From a) { return To(a); }); });
}

// Clamps two s32 to bytes, and shifts the third operand in above them.
template <class Byte>
Execute pack_bytes() {
  return lanewise<u32, s32, s32, u32>([](s32 high, s32 low, u32 above) {
    using Limits = std::numeric_limits<Byte>;
    auto clamped = [](s32 a) { return u8(std::clamp<s32>(a, Limits::min(), Limits::max())); };
    return above << 16 | clamped(high) << 8 | clamped(low);
  });
}

Counter conversion_unit(const std::string& to, const std::string& from) {
  bool to_float = to.starts_with('f');
  bool from_float = from.starts_with('f');
  if (to_float && from_float && to != from) {
    return HALF;
  }
  return to_float || from_float ? CONVERT : FREE;
}

}  // namespace

Execute decode_conversion(Statement& statement) {
  if (statement.has("pack")) {
    statement.instruction.unit = CONVERT;
    if (statement.has("s8")) {
      return pack_bytes<s8>();
    }
    return statement.has("u8") ? pack_bytes<u8>() : nullptr;
  }
  const std::string& to = statement.type_before_last();
  const std::string& from = statement.type();
  if (is_wide_register(statement.operands[0]) && !to.ends_with("64")) {
    return nullptr;
  }
  statement.instruction.unit = conversion_unit(to, from);
  if (!to.starts_with('f')) {
    return for_integer_type(to, [&]<class To>(To) { return to_integer<To>(statement, from); });
  }
  if (from.starts_with('f')) {
    return float_to_float(statement, to, from);
  }
  return for_integer_type(from, [&]<class From>(From) { return integer_to_float<From>(to); });
}
