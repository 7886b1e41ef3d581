// The rules for setp.
#include "decode.h"

namespace {

// A test whose name ends in "u" also holds if either operand is NaN.
template <class Value>
Execute choose_comparison(const std::string& test) {
  auto compare = [](auto holds) { return lanewise<u32, Value, Value>(holds); };
  if (test == "eq") {
    return compare([](Value a, Value b) { return a == b; });
  }
  if (test == "ne") {
    return compare([](Value a, Value b) { return a < b || a > b; });
  }
  if (test == "lt") {
    return compare([](Value a, Value b) { return a < b; });
  }
  if (test == "le") {
    return compare([](Value a, Value b) { return a <= b; });
  }
  if (test == "gt") {
    return compare([](Value a, Value b) { return a > b; });
  }
  if (test == "ge") {
    return compare([](Value a, Value b) { return a >= b; });
  }
  if constexpr (std::is_same_v<Value, float>) {
    if (test == "neu") {
      return compare([](float a, float b) { return a != b; });
    }
    if (test == "ltu") {
      return compare([](float a, float b) { return !(a >= b); });
    }
    if (test == "leu") {
      return compare([](float a, float b) { return !(a > b); });
    }
    if (test == "gtu") {
      return compare([](float a, float b) { return !(a <= b); });
    }
    if (test == "geu") {
      return compare([](float a, float b) { return !(a < b); });
    }
    if (test == "nan") {
      return compare([](float a, float b) { return a != a || b != b; });
    }
  }
  return nullptr;
}

}  // namespace

Execute decode_comparison(Statement& statement) {
  if (statement.operands.size() != 3) {
    return nullptr;
  }
  const std::string& test = statement.words.at(1);
  if (statement.type() == "f32") {
    statement.instruction.unit = FLOAT;
    return choose_comparison<float>(test);
  }
  return for_integer_type(statement.type(),
                          [&]<class Value>(Value) { return choose_comparison<Value>(test); });
}
