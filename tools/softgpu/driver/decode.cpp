// Hands each statement to the rule for its subject.
#include "decode.h"

#include <set>
#include <stdexcept>

namespace {

using Opcodes = std::set<std::string>;
const Opcodes MEMORY_OPCODES = {"ld", "st", "cp", "ldmatrix", "stmatrix"};
const Opcodes TENSOR_OPCODES = {"mma", "wgmma", "tcgen05"};
const Opcodes BIT_OPCODES = {"shl", "shr", "shf", "bfe", "bfi", "prmt", "lop3"};
const Opcodes CONTROL_OPCODES = {"bar",   "barrier",        "bra",      "elect",
                                 "fence", "griddepcontrol", "mbarrier", "ret"};

// Bit counts and predicates are 32 bits wide whatever the instruction's type.
bool is_wide_input(const Statement& statement, size_t position) {
  const std::string& opcode = statement.opcode();
  const std::string& type = statement.type();
  bool is_shift = opcode == "shl" || opcode == "shr" || opcode == "bfe";
  bool is_count = (is_shift && position > 1) || (opcode == "bfi" && position > 2);
  bool is_predicate = opcode == "selp" && position == 3;
  if (is_count || is_predicate || statement.operands[position].starts_with('{')) {
    return false;
  }
  bool is_wide_addend = position == 3 && statement.has("wide") && type.ends_with("32");
  return type.ends_with("64") || type == "f32x2" || is_wide_addend;
}

void add_arithmetic_operands(Statement& statement) {
  statement.add_output(0);
  for (size_t position = 1; position < statement.operands.size(); position++) {
    std::string& operand = statement.operands[position];
    if (statement.type() == "pred" && operand == "-1") {
      operand = "1";  // true is always 1 here
    }
    statement.add_input(position, is_wide_input(statement, position));
  }
}

Execute decode_arithmetic(Statement& statement) {
  bool has_second_result = statement.operands[0].find('|') != std::string::npos;
  if (has_second_result) {
    return nullptr;
  }
  add_arithmetic_operands(statement);
  const std::string& opcode = statement.opcode();
  if (opcode == "cvt") {
    return decode_conversion(statement);
  }
  if (opcode == "shfl" || opcode == "redux") {
    return decode_exchange(statement);
  }
  if (opcode == "mov" || opcode == "selp") {
    return decode_move(statement);
  }
  if (BIT_OPCODES.contains(opcode)) {
    return decode_bits(statement);
  }
  if (opcode == "setp") {
    return decode_comparison(statement);
  }
  return statement.type().starts_with('f') ? decode_float(statement) : decode_integer(statement);
}

Execute apply_rule(Statement& statement) {
  const std::string& opcode = statement.opcode();
  try {
    if (MEMORY_OPCODES.contains(opcode)) {
      return decode_memory(statement);
    }
    if (TENSOR_OPCODES.contains(opcode)) {
      return decode_tensor(statement);
    }
    if (CONTROL_OPCODES.contains(opcode)) {
      return decode_control(statement);
    }
    return decode_arithmetic(statement);
  } catch (const std::logic_error&) {
    return nullptr;  // an operand is missing, or is not the number that the rule expects
  }
}

}  // namespace

void decode_statement(Kernel& kernel, const std::string& text) {
  Statement statement(kernel, text);
  statement.instruction.execute = apply_rule(statement);
  if (!statement.instruction.execute) {
    throw Fault{CUDA_ERROR_NOT_SUPPORTED, "the decoder has no rule for: " + text};
  }
  kernel.code.push_back(std::move(statement.instruction));
}
