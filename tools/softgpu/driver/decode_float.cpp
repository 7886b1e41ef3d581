// The rules for floating-point arithmetic. Approximate instructions are exact here.
#include <cmath>

#include "decode.h"

namespace {

Counter float_unit(const Statement& statement) {
  if (statement.has_any({"approx", "div", "sqrt", "rcp"})) {
    return SPECIAL;
  }
  return statement.type().starts_with("f16") ? HALF : FLOAT;
}

Execute unary_float(const std::string& opcode, const std::string& type) {
  auto rule = [&](auto function) { return floatwise<float>(type, function); };
  if (opcode == "neg") {
    return rule([](float a) { return -a; });
  }
  if (opcode == "abs") {
    return rule([](float a) { return std::fabs(a); });
  }
  if (opcode == "ex2") {
    return rule([](float a) { return std::exp2(a); });
  }
  if (opcode == "lg2") {
    return rule([](float a) { return std::log2(a); });
  }
  if (opcode == "tanh") {
    return rule([](float a) { return std::tanh(a); });
  }
  if (opcode == "sqrt") {
    return rule([](float a) { return std::sqrt(a); });
  }
  if (opcode == "rsqrt") {
    return rule([](float a) { return 1 / std::sqrt(a); });
  }
  if (opcode == "rcp") {
    return rule([](float a) { return 1 / a; });
  }
  return nullptr;
}

Execute binary_float(const std::string& opcode, const std::string& type) {
  auto rule = [&](auto function) { return floatwise<float, float>(type, function); };
  if (opcode == "add") {
    return rule([](float a, float b) { return a + b; });
  }
  if (opcode == "sub") {
    return rule([](float a, float b) { return a - b; });
  }
  if (opcode == "mul") {
    return rule([](float a, float b) { return a * b; });
  }
  if (opcode == "div") {
    return rule([](float a, float b) { return a / b; });
  }
  // These pass over a NaN as fmax and fmin do, in a form that the compiler vectorises.
  if (opcode == "max") {
    return rule([](float a, float b) { return a > b || b != b ? a : b; });
  }
  if (opcode == "min") {
    return rule([](float a, float b) { return a < b || b != b ? a : b; });
  }
  return nullptr;
}

Execute ternary_float(const std::string& opcode, const std::string& type, bool with_relu) {
  auto rule = [&](auto function) { return floatwise<float, float, float>(type, function); };
  if (opcode == "fma" && with_relu) {
    return rule([](float a, float b, float c) { return relu(std::fma(a, b, c)); });
  }
  if (opcode == "fma") {
    return rule([](float a, float b, float c) { return std::fma(a, b, c); });
  }
  if (opcode == "max") {
    return rule([](float a, float b, float c) { return std::fmax(std::fmax(a, b), c); });
  }
  return nullptr;
}

// The last operand and the result are f32, and the others f16.
Execute mixed_precision(const std::string& opcode) {
  if (opcode == "add") {
    return lanewise<float, u32, float>([](u32 a, float b) { return from_half(a) + b; });
  }
  if (opcode == "sub") {
    return lanewise<float, u32, float>([](u32 a, float b) { return from_half(a) - b; });
  }
  if (opcode != "fma") {
    return nullptr;
  }
  return lanewise<float, u32, u32, float>(
      [](u32 a, u32 b, float c) { return std::fma(from_half(a), from_half(b), c); });
}

}  // namespace

Execute decode_float(Statement& statement) {
  const std::string& opcode = statement.opcode();
  const std::string& type = statement.type();
  statement.instruction.unit = float_unit(statement);
  if (statement.has_any({"sat", "NaN", "rz", "rm", "rp", "xorsign"})) {
    return nullptr;
  }
  if (type == "f16" && statement.has("f32")) {
    return mixed_precision(opcode);
  }
  switch (statement.instruction.inputs.size()) {
    case 1:
      return unary_float(opcode, type);
    case 2:
      return binary_float(opcode, type);
    case 3:
      return ternary_float(opcode, type, statement.has("relu"));
    default:
      return nullptr;
  }
}
