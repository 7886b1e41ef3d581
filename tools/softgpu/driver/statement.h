// One PTX statement on its way to becoming an Instruction.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "kernel.h"

using Words = std::vector<std::string>;

std::string trimmed(const std::string& text);

// A separator inside braces does not count.
Words split(const std::string& text, char separator);

// The registers of a vector such as {%r1, %r2}, or else the operand itself.
Words members(const std::string& operand);

u64 parse_number(const std::string& text);

// LLVM names its 64-bit registers so. Declarations are not read.
inline bool is_wide_register(const std::string& operand) {
  return operand.starts_with("%rd");
}

// Finds or makes the slot of a register, a parameter or a constant. Only a constant takes its width
// from `wide`; the others' names give theirs.
int slot_of(Kernel& kernel, const std::string& operand, bool wide = false);

struct Statement {
  Statement(Kernel& kernel, const std::string& text);

  Kernel& kernel;
  Words words;  // of the instruction's name: ld.global.v4.b32 has four
  Words operands;
  Instruction instruction;

  const std::string& opcode() const {
    return words.front();
  }
  const std::string& type() const {
    return words.back();
  }
  const std::string& type_before_last() const {
    return words.at(words.size() - 2);
  }
  bool has(std::string_view word) const {
    return std::ranges::find(words, word) != words.end();
  }

  bool has_any(std::initializer_list<std::string_view> choices) const {
    return std::ranges::any_of(choices, [&](std::string_view word) { return has(word); });
  }

  // These add an operand's slots to the instruction.
  void add_output(int position);
  void add_input(int position, bool wide = false);
  s64 add_address(int position);  // returns the offset in [base+offset]
};
