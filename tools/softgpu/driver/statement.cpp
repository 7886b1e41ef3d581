#include "statement.h"

#include "lanewise.h"

namespace {

constexpr const char* BLANKS = " \t\n";
constexpr const char* SHARED_BASE = "global_smem";  // Triton's name for dynamic shared memory
constexpr u64 REGISTER_POISON = 0xCDCDCDCDCDCDCDCD;

std::string take_first_word(std::string& text) {
  size_t end = std::min(text.find_first_of(BLANKS), text.size());
  std::string word = text.substr(0, end);
  text = trimmed(text.substr(end));
  return word;
}

int add_slot(Kernel& kernel, u64 value, bool wide) {
  int slot = kernel.initial_registers.size();
  kernel.initial_registers.resize(slot + (wide ? 2 : 1));
  Slot* first = &kernel.initial_registers[slot];
  if (wide) {
    std::fill_n(reinterpret_cast<u64*>(first), LANES, value);
  } else {
    std::fill_n(first->lanes, LANES, u32(value));
  }
  return slot;
}

// PTX lets a register be wider than the type that is read from it. Slots do not, so this copies
// the low half into a slot of its own.
int emit_low_half(Kernel& kernel, const std::string& wide_register) {
  int low = slot_of(kernel, "low" + wide_register);
  kernel.code.push_back({
      .execute = lanewise<u32, u64>([](u64 value) { return value; }),
      .outputs = {low},
      .inputs = {slot_of(kernel, wide_register)},
      .unit = FREE,
  });
  return low;
}

}  // namespace

std::string trimmed(const std::string& text) {
  size_t first = text.find_first_not_of(BLANKS);
  if (first == text.npos) {
    return "";
  }
  return text.substr(first, text.find_last_not_of(BLANKS) + 1 - first);
}

Words split(const std::string& text, char separator) {
  Words parts(1);
  int open_braces = 0;
  for (char letter : text) {
    open_braces += int(letter == '{') - int(letter == '}');
    if (letter == separator && !open_braces) {
      parts.emplace_back();
    } else {
      parts.back().push_back(letter);
    }
  }
  for (std::string& part : parts) {
    part = trimmed(part);
  }
  return parts;
}

Words members(const std::string& operand) {
  if (!operand.starts_with('{')) {
    return {operand};
  }
  return split(operand.substr(1, operand.size() - 2), ',');
}

u64 parse_number(const std::string& text) {
  bool is_float_bits = text.starts_with("0f");
  return is_float_bits ? std::stoull(text.substr(2), nullptr, 16) : std::stoull(text, nullptr, 0);
}

int slot_of(Kernel& kernel, const std::string& operand, bool wide) {
  bool is_number = isdigit(operand[0]) || operand[0] == '-';
  bool is_constant = is_number || operand == SHARED_BASE;
  if (!is_constant) {
    wide = is_wide_register(operand) || operand.find("_param_") != operand.npos;
  }
  auto [entry, is_new] = kernel.slots.try_emplace(is_constant && wide ? operand + "L" : operand);
  if (is_new) {
    u64 value = is_constant ? 0 : REGISTER_POISON;
    entry->second = add_slot(kernel, is_number ? parse_number(operand) : value, wide);
  }
  return entry->second;
}

Statement::Statement(Kernel& kernel, const std::string& text) : kernel(kernel) {
  instruction.text = text;
  std::string rest = text;
  if (rest.starts_with('@')) {
    std::string guard = take_first_word(rest);
    instruction.guard_negated = guard.starts_with("@!");
    instruction.guard = slot_of(kernel, guard.substr(instruction.guard_negated ? 2 : 1));
  }
  words = split(take_first_word(rest), '.');
  operands = split(rest, ',');
}

void Statement::add_output(int position) {
  for (const std::string& member : members(operands.at(position))) {
    instruction.outputs.push_back(slot_of(kernel, member));
  }
}

void Statement::add_input(int position, bool wide) {
  for (const std::string& member : members(operands.at(position))) {
    bool too_wide = !wide && is_wide_register(member);
    instruction.inputs.push_back(too_wide ? emit_low_half(kernel, member)
                                          : slot_of(kernel, member, wide));
  }
}

s64 Statement::add_address(int position) {
  const std::string& bracketed = operands.at(position);
  Words terms = split(bracketed.substr(1, bracketed.size() - 2), '+');
  instruction.inputs.push_back(slot_of(kernel, terms[0]));
  return terms.size() > 1 ? parse_number(terms[1]) : 0;
}
