// The rules for loads, stores and asynchronous copies.
#include <regex>

#include "control.h"
#include "decode.h"
#include "transfers.h"

namespace {

Execute decode_async_copy(Statement& statement) {
  Instruction& instruction = statement.instruction;
  if (statement.has("commit_group")) {
    instruction.unit = CONTROL;
    return commit_copies;
  }
  if (statement.has("wait_group")) {
    instruction.unit = CONTROL;
    instruction.immediate = parse_number(statement.operands[0]);
    return await_copies;
  }
  if (statement.has("bulk")) {
    return nullptr;
  }
  instruction.offset = statement.add_address(0);
  instruction.second_offset = statement.add_address(1);
  instruction.immediate = parse_number(statement.operands.at(2));
  statement.add_input(statement.operands.size() - 1);  // without a fourth, all the bytes are read
  return copy_async;
}

// A load into registers that are wider than its type goes into narrow ones, and is then extended.
Execute decode_widening_load(Statement& statement) {
  static const std::regex WIDE_OUTSIDE_ADDRESS(R"(%rd(\d+)(?![^\[]*\]))");
  Kernel& kernel = statement.kernel;
  const Instruction& load = statement.instruction;
  decode_statement(kernel, std::regex_replace(load.text, WIDE_OUTSIDE_ADDRESS, "%low$1"));
  Execute extend = statement.type().starts_with('s')
                       ? lanewise<s64, s32>([](s32 value) { return value; })
                       : lanewise<u64, u32>([](u32 value) { return value; });
  for (const std::string& target : members(statement.operands[0])) {
    if (!is_wide_register(target)) {
      continue;
    }
    kernel.code.push_back({
        .execute = extend,
        .outputs = {slot_of(kernel, target)},
        .inputs = {slot_of(kernel, "%low" + target.substr(strlen("%rd")))},
        .guard = load.guard,
        .guard_negated = load.guard_negated,
        .unit = FREE,
    });
  }
  statement.instruction = {.unit = FREE};
  return do_nothing;
}

// A parameter is a 64-bit register, which the launch fills.
Execute decode_parameter_load(Statement& statement) {
  statement.instruction.unit = FREE;
  auto same = [](u64 value) { return value; };
  return statement.type().ends_with("64") ? lanewise<u64, u64>(same) : lanewise<u32, u64>(same);
}

template <Direction DIRECTION>
Execute choose_transfer(const Statement& statement) {
  if (statement.opcode().ends_with("matrix")) {
    if (!statement.has("m8n8")) {
      return nullptr;
    }
    return statement.has("trans") ? move_matrices<DIRECTION, true>
                                  : move_matrices<DIRECTION, false>;
  }
  return for_integer_type(bits_type(statement.type()), [&]<class Element>(Element) -> Execute {
    return statement.has("global") ? transfer<Element, Space::GLOBAL, DIRECTION>
                                   : transfer<Element, Space::SHARED, DIRECTION>;
  });
}

Execute decode_store(Statement& statement) {
  statement.instruction.offset = statement.add_address(0);
  statement.add_input(1, statement.type().ends_with("64"));
  return choose_transfer<Direction::STORE>(statement);
}

Execute decode_load(Statement& statement) {
  bool has_wide_target = std::ranges::any_of(members(statement.operands[0]), is_wide_register);
  if (has_wide_target && !statement.type().ends_with("64")) {
    return decode_widening_load(statement);
  }
  statement.instruction.offset = statement.add_address(1);
  statement.add_output(0);
  if (statement.has("param")) {
    return decode_parameter_load(statement);
  }
  return choose_transfer<Direction::LOAD>(statement);
}

}  // namespace

Execute decode_memory(Statement& statement) {
  statement.instruction.unit = statement.has("global") ? GLOBAL : SHARED;
  if (statement.opcode() == "cp") {
    return decode_async_copy(statement);
  }
  return statement.opcode().starts_with("st") ? decode_store(statement) : decode_load(statement);
}
