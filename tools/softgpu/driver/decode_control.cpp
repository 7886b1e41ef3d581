// The rules for branches, barriers and fences.
#include "control.h"
#include "decode.h"

namespace {

Execute decode_mbarrier(Statement& statement) {
  if (statement.has("init")) {
    statement.instruction.offset = statement.add_address(0);
    statement.add_input(1);
    return start_mbarrier;
  }
  if (statement.has("try_wait")) {
    statement.add_output(0);
    statement.instruction.offset = statement.add_address(1);
    statement.add_input(2);
    return try_mbarrier;
  }
  return statement.has("inval") ? do_nothing : nullptr;
}

// A warp's lanes run in step here, and every write is seen at once.
bool is_always_satisfied(const Statement& statement) {
  bool is_warp_barrier = statement.opcode() == "bar" && statement.has("warp");
  return is_warp_barrier || statement.opcode() == "fence" || statement.has("launch_dependents");
}

}  // namespace

Execute decode_control(Statement& statement) {
  const std::string& opcode = statement.opcode();
  statement.instruction.unit = CONTROL;
  if (is_always_satisfied(statement)) {
    return do_nothing;
  }
  if (opcode == "mbarrier") {
    return decode_mbarrier(statement);
  }
  if (opcode == "griddepcontrol") {
    return await_grid;
  }
  if (opcode == "ret") {
    return end_lanes;
  }
  if (opcode == "bra") {
    return branch;  // decode_file.cpp, which sees the labels, sets the target
  }
  if (opcode == "elect") {
    std::string predicate = split(statement.operands[0], '|').at(1);
    statement.instruction.outputs = {slot_of(statement.kernel, predicate)};
    return elect_lane;
  }
  bool is_for_whole_block = statement.has("sync") && statement.operands.size() == 1;
  return is_for_whole_block ? wait_at_barrier : nullptr;
}
