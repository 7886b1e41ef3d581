// wgmma, the tensor cores' instruction on SM 90.
#pragma once

#include "shared_matrix.h"

enum WgmmaFlags { A_IN_REGISTERS = 1, A_TRANSPOSED = 2, B_TRANSPOSED = 4 };

template <class Operand>
SharedMatrix<Operand> wgmma_matrix(Warp& warp, int descriptor_slot, bool transposed) {
  constexpr int SWIZZLE_BYTES[] = {16, 128, 64, 32};
  u64 descriptor = warp.lanes<u64>(descriptor_slot)[0];
  return {warp, descriptor, SWIZZLE_BYTES[descriptor >> 62], transposed};
}

// Inputs: B's descriptor, whether to accumulate, and A's descriptor or registers.
// Each of a group's four warps does its own 16 rows.
template <class Operand>
void wgmma(Warp& warp, const Instruction& instruction) {
  constexpr int DEPTH = FULL_DEPTH<Operand>;
  Column a[DEPTH];
  if (instruction.flags & A_IN_REGISTERS) {
    read_a_fragments<Operand>(warp, &instruction.inputs[2], a);
  } else {
    auto matrix =
        wgmma_matrix<Operand>(warp, instruction.inputs[2], instruction.flags & A_TRANSPOSED);
    matrix.read_tile(warp.index % 4 * TILE_ROWS, a);
    warp.block->counts[WAVEFRONTS] += 4;
  }

  auto b = wgmma_matrix<Operand>(warp, instruction.inputs[0], instruction.flags & B_TRANSPOSED);
  int fragments = instruction.outputs.size();
  int columns = 2 * fragments;
  Column sums[MOST_COLUMNS];
  for (int column = 0; column < columns; column++) {
    float b_column[DEPTH];
    b.read_vector(column, b_column);
    sums[column] = column_product<DEPTH>(a, b_column);
  }
  warp.block->counts[WAVEFRONTS] += columns / 16;  // the four warps share the reading of B

  bool accumulates = warp.lanes(instruction.inputs[1])[0];
  for (int fragment = 0; fragment < fragments; fragment++) {
    u32* d = warp.lanes(instruction.outputs[fragment]);
    for (int lane = 0; lane < LANES; lane++) {
      d[lane] = accumulated<Operand>(accumulates ? d[lane] : 0, sum_for(sums, fragment, lane));
    }
  }
  count_macs<Operand>(warp, TILE_ROWS * columns * DEPTH);
}
