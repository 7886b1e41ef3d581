// The tensor cores' arithmetic, and `mma`, their instruction on SM 80 to 89 and 120.
// In D = A B + C, A is rows x depth and B is depth x columns. An operand is s8, u8 or Half.
#pragma once

#include "warp.h"

struct Half {
  u16 bits;
};

// Operands are widened to floats, which hold the sum of 32 INT8 products exactly.
constexpr int TILE_ROWS = 16;
using Column = float __attribute__((vector_size(TILE_ROWS * sizeof(float))));

template <class Operand>
constexpr bool IS_INT8 = sizeof(Operand) == 1;

template <class Operand>
constexpr int PER_REGISTER = sizeof(u32) / sizeof(Operand);

// A product is 32 bytes deep, but for the short form of mma.
template <class Operand>
constexpr int FULL_DEPTH = 32 / sizeof(Operand);

template <class Operand>
float unpacked(u32 word, int position) {
  if constexpr (IS_INT8<Operand>) {
    return Operand(word >> 8 * position);
  } else {
    return from_half(word >> 16 * position);
  }
}

// The accumulator is an s32 for INT8, and an f32 for FP16.
template <class Operand>
u32 accumulated(u32 accumulator, float sum) {
  return IS_INT8<Operand> ? accumulator + s32(sum) : as_bits(as_float(accumulator) + sum);
}

template <class Operand>
void count_macs(Warp& warp, int macs) {
  constexpr int MACS_IN_A_CYCLE = IS_INT8<Operand> ? 512 : 256;
  warp.block->counts[IS_INT8<Operand> ? MACS_INT8 : MACS_FP16] += macs;
  warp.extra_cycles += macs / MACS_IN_A_CYCLE;
}

// Four neighbouring lanes share a row. Odd registers hold the lower eight rows.
template <class Operand, int DEPTH = FULL_DEPTH<Operand>>
void read_a_fragments(Warp& warp, const int* slots, Column* a) {
  constexpr int PACKED = PER_REGISTER<Operand>;
  for (int fragment = 0; fragment < DEPTH / (2 * PACKED); fragment++) {
    const u32* words = warp.lanes(slots[fragment]);
    for (int lane = 0; lane < LANES; lane++) {
      int row = lane / 4 + fragment % 2 * 8;
      int first_depth = (fragment / 2 * 4 + lane % 4) * PACKED;
      for (int position = 0; position < PACKED; position++) {
        a[first_depth + position][row] = unpacked<Operand>(words[lane], position);
      }
    }
  }
}

// Four neighbouring lanes share a column.
template <class Operand, int DEPTH>
void read_b_fragments(Warp& warp, const int* slots, float (*b)[DEPTH]) {
  constexpr int PACKED = PER_REGISTER<Operand>;
  for (int fragment = 0; fragment < DEPTH / (4 * PACKED); fragment++) {
    const u32* words = warp.lanes(slots[fragment]);
    for (int lane = 0; lane < LANES; lane++) {
      int first_depth = (fragment * 4 + lane % 4) * PACKED;
      for (int position = 0; position < PACKED; position++) {
        b[lane / 4][first_depth + position] = unpacked<Operand>(words[lane], position);
      }
    }
  }
}

// A times one column of B. Four partial sums keep the CPU's adders busy.
template <int DEPTH>
Column column_product(const Column* a, const float* b_column) {
  Column partial[4] = {};
  for (int depth = 0; depth < DEPTH; depth++) {
    partial[depth % 4] += a[depth] * b_column[depth];
  }
  return partial[0] + partial[1] + partial[2] + partial[3];
}

// The sum that belongs in one lane of an accumulator's register. Four registers cover 8 columns.
inline float sum_for(const Column* sums, int fragment, int lane) {
  int column = fragment / 4 * 8 + lane % 4 * 2 + fragment % 2;
  int row = lane / 4 + fragment / 2 % 2 * 8;
  return sums[column][row];
}

// Inputs: the registers of A, then those of B, then four of C.
template <class A, class B, int DEPTH>
void mma(Warp& warp, const Instruction& instruction) {
  constexpr int COLUMNS = 8;
  const int* a_slots = instruction.inputs.data();
  const int* b_slots = a_slots + TILE_ROWS * DEPTH / (LANES * PER_REGISTER<A>);
  const int* c_slots = b_slots + COLUMNS * DEPTH / (LANES * PER_REGISTER<B>);
  Column a[DEPTH];
  float b[COLUMNS][DEPTH];
  read_a_fragments<A, DEPTH>(warp, a_slots, a);
  read_b_fragments<B, DEPTH>(warp, b_slots, b);

  Column sums[COLUMNS];
  for (int column = 0; column < COLUMNS; column++) {
    sums[column] = column_product<DEPTH>(a, b[column]);
  }
  for (int fragment = 0; fragment < 4; fragment++) {
    const u32* c = warp.lanes(c_slots[fragment]);
    u32* d = warp.lanes(instruction.outputs[fragment]);
    for (int lane = 0; lane < LANES; lane++) {
      d[lane] = accumulated<A>(c[lane], sum_for(sums, fragment, lane));
    }
  }
  count_macs<A>(warp, TILE_ROWS * COLUMNS * DEPTH);
}
