// The rules for instructions that pass values between a warp's lanes.
#include <cmath>

#include "decode.h"

namespace {

enum class Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// `bounds` has a mask that splits the warp into segments, and a limit within each. A lane whose
// source lies past the limit keeps its own value.
template <Shuffle MODE>
int source_lane(int lane, int operand, u32 bounds) {
  int segment_mask = bounds >> 8 & 31;
  int first = lane & segment_mask;
  int limit = first | (bounds & 31 & ~segment_mask);
  if (MODE == Shuffle::UP) {
    return lane - operand >= limit ? lane - operand : lane;
  }
  int source = first | (operand & ~segment_mask);
  if (MODE == Shuffle::DOWN) {
    source = lane + operand;
  }
  if (MODE == Shuffle::BUTTERFLY) {
    source = lane ^ operand;
  }
  return source <= limit ? source : lane;
}

template <Shuffle MODE>
void shuffle(Warp& warp, const Instruction& instruction) {
  const u32* values = warp.lanes(instruction.inputs[0]);
  const u32* operands = warp.lanes(instruction.inputs[1]);
  const u32* bounds = warp.lanes(instruction.inputs[2]);
  u32 results[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    results[lane] = values[source_lane<MODE>(lane, operands[lane] & 31, bounds[lane])];
  }
  write_masked(warp.lanes(instruction.outputs[0]), results, warp.mask);
}

void warp_maximum(Warp& warp, const Instruction& instruction) {
  const u32* values = warp.lanes(instruction.inputs[0]);
  const u32* member_masks = warp.lanes(instruction.inputs[1]);
  u32 results[LANES];
  for (int lane = 0; lane < LANES; lane++) {
    float maximum = NAN;
    for (int member : LanesOf{member_masks[lane]}) {
      maximum = std::fmax(maximum, as_float(values[member]));
    }
    results[lane] = as_bits(maximum);
  }
  write_masked(warp.lanes(instruction.outputs[0]), results, warp.mask);
}

}  // namespace

Execute decode_exchange(Statement& statement) {
  statement.instruction.unit = SHUFFLE;
  if (statement.words == Words{"redux", "sync", "max", "f32"}) {
    return warp_maximum;
  }
  if (statement.has("up")) {
    return shuffle<Shuffle::UP>;
  }
  if (statement.has("down")) {
    return shuffle<Shuffle::DOWN>;
  }
  if (statement.has("bfly")) {
    return shuffle<Shuffle::BUTTERFLY>;
  }
  if (statement.has("idx")) {
    return shuffle<Shuffle::INDEX>;
  }
  return nullptr;
}
