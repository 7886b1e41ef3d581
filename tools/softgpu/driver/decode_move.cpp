// The rules for mov and selp, which pass bits on unchanged.
#include "decode.h"

namespace {

template <class Whole, class Part>
void split_in_two(Warp& warp, const Instruction& instruction) {
  for (int lane : LanesOf{warp.mask}) {
    Whole whole = warp.lanes<Whole>(instruction.inputs[0])[lane];
    warp.lanes(instruction.outputs[0])[lane] = Part(whole);
    warp.lanes(instruction.outputs[1])[lane] = Part(whole >> 8 * sizeof(Part));
  }
}

template <class Whole, class Part>
Execute join_two() {
  return lanewise<Whole, Part, Part>(
      [](Part low, Part high) { return Whole(high) << 8 * sizeof(Part) | low; });
}

template <class Value>
Execute select_value(Value) {
  return lanewise<Value, Value, Value, u32>(
      [](Value a, Value b, u32 predicate) { return predicate ? a : b; });
}

template <class Value>
Execute copy_value(Value) {
  return lanewise<Value, Value>([](Value a) { return a; });
}

}  // namespace

Execute decode_move(Statement& statement) {
  Instruction& instruction = statement.instruction;
  std::string type = bits_type(statement.type());
  if (statement.opcode() == "selp") {
    return for_integer_type(type, [](auto value) { return select_value(value); });
  }
  instruction.unit = FREE;
  if (instruction.outputs.size() == 2) {
    return type == "b64" ? split_in_two<u64, u32> : split_in_two<u32, u16>;
  }
  if (instruction.inputs.size() == 2) {
    if (type == "b64") {
      return join_two<u64, u32>();
    }
    instruction.unit = INTEGER;  // two halves in one register take a real instruction
    return join_two<u32, u16>();
  }
  if (instruction.inputs.size() > 2 || instruction.outputs.size() > 2) {
    return nullptr;
  }
  return for_integer_type(type, [](auto value) { return copy_value(value); });
}
