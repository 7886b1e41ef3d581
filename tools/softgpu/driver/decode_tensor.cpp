// The rules for the tensor cores and tensor memory.
#include "control.h"
#include "decode.h"
#include "tcgen05.h"
#include "wgmma.h"

namespace {

template <int DEPTH>
Execute choose_integer_mma(const std::string& a_type, const std::string& b_type) {
  if (a_type == "s8" && b_type == "s8") {
    return mma<s8, s8, DEPTH>;
  }
  if (a_type == "u8" && b_type == "s8") {
    return mma<u8, s8, DEPTH>;
  }
  if (a_type == "s8" && b_type == "u8") {
    return mma<s8, u8, DEPTH>;
  }
  if (a_type == "u8" && b_type == "u8") {
    return mma<u8, u8, DEPTH>;
  }
  return nullptr;
}

// The name ends with the types of D, A, B and C, which `.satfinite` may follow.
Execute decode_mma(Statement& statement) {
  if (statement.has("sp")) {
    return nullptr;
  }
  statement.add_output(0);
  for (int position : {1, 2, 3}) {
    statement.add_input(position);
  }
  std::erase(statement.words, "satfinite");
  const std::string& a_type = statement.words.at(statement.words.size() - 3);
  const std::string& b_type = statement.type_before_last();
  if (statement.has("m16n8k32")) {
    return choose_integer_mma<32>(a_type, b_type);
  }
  if (!statement.has("m16n8k16")) {
    return nullptr;
  }
  if (a_type == "f16" && statement.type() == "f32") {
    return mma<Half, Half, 16>;
  }
  return choose_integer_mma<16>(a_type, b_type);
}

// Operands: D, A, B, whether to accumulate, and for FP16 two scales and then the transpositions.
Execute decode_wgmma(Statement& statement) {
  statement.add_output(0);
  statement.add_input(2, true);
  statement.add_input(3);
  statement.add_input(1, true);
  int& flags = statement.instruction.flags;
  bool a_in_registers = statement.operands[1].starts_with('{');
  if (a_in_registers) {
    flags |= A_IN_REGISTERS;
  }
  if (statement.has("s8") && !statement.has("u8")) {
    return wgmma<s8>;
  }
  if (!statement.has("f32") || !statement.has("f16")) {
    return nullptr;
  }
  if (!a_in_registers && statement.operands.at(6) == "1") {
    flags |= A_TRANSPOSED;
  }
  if (statement.operands.back() == "1") {
    flags |= B_TRANSPOSED;
  }
  return wgmma<Half>;
}

Execute decode_tcgen05_mma(Statement& statement) {
  Instruction& instruction = statement.instruction;
  instruction.offset = statement.add_address(0);
  if (statement.operands.at(1).starts_with('[')) {
    instruction.flags = A_IN_TENSOR_MEMORY;
    instruction.second_offset = statement.add_address(1);
  } else {
    statement.add_input(1, true);
  }
  statement.add_input(2, true);
  statement.add_input(3);
  statement.add_input(4);
  if (statement.has("kind::i8")) {
    return tcgen05_mma<s8>;
  }
  return statement.has("kind::f16") ? tcgen05_mma<Half> : nullptr;
}

bool has_known_layout(const Statement& statement) {
  return statement.has_any({"32x32b", "16x32bx2"}) &&
         !statement.has_any({"pack::16b", "unpack::16b"});
}

Execute decode_tensor_memory_store(Statement& statement) {
  Instruction& instruction = statement.instruction;
  instruction.offset = statement.add_address(0);
  if (statement.has("16x32bx2")) {
    instruction.flags |= SPLIT_WARP;
    instruction.second_offset = parse_number(statement.operands.at(1));
  }
  statement.add_input(statement.operands.size() - 1);
  return move_tensor_memory<Direction::STORE>;
}

Execute decode_tensor_memory_load(Statement& statement) {
  Instruction& instruction = statement.instruction;
  bool reduces = statement.has("red");
  if (reduces && !statement.has("max")) {
    return nullptr;
  }
  instruction.offset = statement.add_address(reduces ? 2 : 1);
  if (statement.has("16x32bx2")) {
    instruction.flags |= SPLIT_WARP;
    instruction.second_offset = parse_number(statement.operands.back());
  }
  statement.add_output(0);
  if (reduces) {
    instruction.flags |= WITH_MAXIMUM;
    statement.add_output(1);
  }
  return move_tensor_memory<Direction::LOAD>;
}

// All but the products themselves.
Execute decode_tensor_control(Statement& statement) {
  Instruction& instruction = statement.instruction;
  if (statement.has("wait_group")) {
    instruction.immediate = parse_number(statement.operands[0]);
    return await_products;
  }
  if (statement.has("alloc")) {
    instruction.offset = statement.add_address(0);
    instruction.immediate = parse_number(statement.operands.at(1));
    return allocate_tensor_memory;
  }
  if (statement.has("commit")) {
    instruction.offset = statement.add_address(0);
    return arrive_at_mbarrier;
  }
  if (statement.has_any({"ld", "st"})) {
    if (!has_known_layout(statement)) {
      return nullptr;
    }
    return statement.has("st") ? decode_tensor_memory_store(statement)
                               : decode_tensor_memory_load(statement);
  }
  // What is left orders work that is done at once here, or frees what the block's end frees.
  return statement.has_any({"cp", "shift"}) ? nullptr : do_nothing;
}

}  // namespace

Execute decode_tensor(Statement& statement) {
  statement.instruction.unit = TENSOR;
  if (statement.opcode() == "mma") {
    return decode_mma(statement);
  }
  if (statement.has("mma_async")) {
    return decode_wgmma(statement);
  }
  if (statement.has("mma")) {
    return decode_tcgen05_mma(statement);
  }
  statement.instruction.unit = CONTROL;
  return decode_tensor_control(statement);
}
