// From PTX text to instructions. The rules know what Triton emits; the rest is refused by name.
#pragma once

#include "lanewise.h"
#include "statement.h"

Kernel decode_file(const std::string& ptx_path);

// Appends one statement's instructions to the kernel.
void decode_statement(Kernel& kernel, const std::string& text);

// A rule fills in the statement's instruction and returns what executes it, or null for a form that
// it does not know.
Execute decode_memory(Statement& statement);
Execute decode_tensor(Statement& statement);
Execute decode_control(Statement& statement);

// These find their operands added already: the first as outputs, and the rest as inputs.
Execute decode_conversion(Statement& statement);
Execute decode_exchange(Statement& statement);
Execute decode_move(Statement& statement);
Execute decode_comparison(Statement& statement);
Execute decode_bits(Statement& statement);
Execute decode_float(Statement& statement);
Execute decode_integer(Statement& statement);
