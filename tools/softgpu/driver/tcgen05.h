// Tensor memory, and the tensor cores' instructions on SM 100 and 110.
#pragma once

#include <cmath>

#include "shared_matrix.h"
#include "transfers.h"

constexpr int TENSOR_LANES = 128;
constexpr int TENSOR_COLUMNS = 512;

enum Tcgen05Flags { SPLIT_WARP = 1, WITH_MAXIMUM = 2, A_IN_TENSOR_MEMORY = 4 };

// An address has a lane in its upper half, and a column in its lower half.
inline u32& tensor_cell(Warp& warp, u32 address, int lane_offset, int column_offset) {
  int lane = (address >> 16) + lane_offset;
  int column = (address & 0xFFFF) + column_offset;
  if (lane >= TENSOR_LANES || column >= warp.block->tensor_columns) {
    throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS, "outside the allocated tensor memory"};
  }
  return warp.block->tensor_memory[lane * TENSOR_COLUMNS + column];
}

// Writes the address of `immediate` new columns to shared memory. They start as NaN.
inline void allocate_tensor_memory(Warp& warp, const Instruction& instruction) {
  Block& block = *warp.block;
  block.tensor_memory.resize(TENSOR_LANES * TENSOR_COLUMNS, ~0u);
  *reinterpret_cast<u32*>(shared_operand(warp, instruction, 0, sizeof(u32))) = block.tensor_columns;
  block.tensor_columns += instruction.immediate;
  require(block.tensor_columns <= TENSOR_COLUMNS, CUDA_ERROR_LAUNCH_FAILED,
          "more than 512 columns of tensor memory");
}

// The shape is 32x32b, or with SPLIT_WARP 16x32bx2, whose upper 16 threads lie `second_offset`
// columns further on. WITH_MAXIMUM, a load's last output is the largest of its values.
template <Direction DIRECTION>
void move_tensor_memory(Warp& warp, const Instruction& instruction) {
  auto [slots, count] = data_slots<DIRECTION>(instruction);
  if (instruction.flags & WITH_MAXIMUM) {
    count--;
  }
  u32 address = warp.lanes(instruction.inputs[0])[0] + instruction.offset;
  require(int(address >> 16) / LANES == warp.index % 4, CUDA_ERROR_ILLEGAL_ADDRESS,
          "another warp's lanes of tensor memory");
  bool split = instruction.flags & SPLIT_WARP;
  for (int lane = 0; lane < LANES; lane++) {
    int tensor_lane = split ? lane % 16 : lane;
    int first_column = split ? lane / 16 * instruction.second_offset : 0;
    float maximum = -INFINITY;
    for (int at = 0; at < count; at++) {
      u32& cell = tensor_cell(warp, address, tensor_lane, first_column + at);
      if (DIRECTION == Direction::STORE) {
        cell = warp.lanes(slots[at])[lane];
      } else {
        warp.lanes(slots[at])[lane] = cell;
      }
      maximum = std::fmax(maximum, as_float(cell));
    }
    if (instruction.flags & WITH_MAXIMUM) {
      warp.lanes(slots[count])[lane] = as_bits(maximum);
    }
  }
}

// The fields of tcgen05.mma's instruction descriptor.
struct ProductShape {
  u32 bits;

  int rows() const {
    return (bits >> 24 & 31) * 16;
  }
  int columns() const {
    return (bits >> 17 & 63) * 8;
  }
  bool a_transposed() const {
    return bits >> 15 & 1;
  }
  bool b_transposed() const {
    return bits >> 16 & 1;
  }
  bool sparse_or_negated() const {
    return bits & 0x6004;
  }

  // A product of 64 rows uses the first 16 of each warp's 32 lanes.
  int lane_of(int row) const {
    return rows() == TENSOR_LANES ? row : row / 16 * 32 + row % 16;
  }
};

template <class Operand>
SharedMatrix<Operand> tcgen05_matrix(Warp& warp, u64 descriptor, bool transposed) {
  constexpr int SWIZZLE_BYTES[] = {16, 0, 128, 0, 64, 0, 32, 0};
  int swizzle_bytes = SWIZZLE_BYTES[descriptor >> 61];
  require(swizzle_bytes, CUDA_ERROR_NOT_SUPPORTED, "no rule for this swizzle");
  return {warp, descriptor, swizzle_bytes, transposed};
}

template <class Operand>
void read_tcgen05_tile(Warp& warp, const Instruction& instruction, ProductShape shape,
                       int first_row, Column* a) {
  int issuer = std::countr_zero(warp.mask);
  if (!(instruction.flags & A_IN_TENSOR_MEMORY)) {
    u64 descriptor = warp.lanes<u64>(instruction.inputs[1])[issuer];
    tcgen05_matrix<Operand>(warp, descriptor, shape.a_transposed()).read_tile(first_row, a);
    return;
  }
  constexpr int PACKED = PER_REGISTER<Operand>;
  u32 address = warp.lanes(instruction.inputs[1])[issuer] + instruction.second_offset;
  for (int row = 0; row < TILE_ROWS; row++) {
    for (int depth = 0; depth < FULL_DEPTH<Operand>; depth++) {
      u32 word = tensor_cell(warp, address, shape.lane_of(first_row + row), depth / PACKED);
      a[depth][row] = unpacked<Operand>(word, depth % PACKED);
    }
  }
}

// Inputs: D's address, A's address or descriptor, B's descriptor, the shape, and whether to
// accumulate. One thread issues the whole product.
template <class Operand>
void tcgen05_mma(Warp& warp, const Instruction& instruction) {
  constexpr int DEPTH = FULL_DEPTH<Operand>;
  int issuer = std::countr_zero(warp.mask);
  ProductShape shape{warp.lanes(instruction.inputs[3])[issuer]};
  require(std::popcount(warp.mask) == 1 && !shape.sparse_or_negated(), CUDA_ERROR_NOT_SUPPORTED,
          "no rule for this form of tcgen05.mma");
  u32 d_address = warp.lanes(instruction.inputs[0])[issuer] + instruction.offset;
  bool accumulates = warp.lanes(instruction.inputs[4])[issuer];

  u64 b_descriptor = warp.lanes<u64>(instruction.inputs[2])[issuer];
  auto b_matrix = tcgen05_matrix<Operand>(warp, b_descriptor, shape.b_transposed());
  float b[MOST_COLUMNS][DEPTH];
  for (int column = 0; column < shape.columns(); column++) {
    b_matrix.read_vector(column, b[column]);
  }

  for (int first_row = 0; first_row < shape.rows(); first_row += TILE_ROWS) {
    Column a[DEPTH];
    read_tcgen05_tile<Operand>(warp, instruction, shape, first_row, a);
    for (int column = 0; column < shape.columns(); column++) {
      Column sums = column_product<DEPTH>(a, b[column]);
      for (int row = 0; row < TILE_ROWS; row++) {
        u32& cell = tensor_cell(warp, d_address, shape.lane_of(first_row + row), column);
        cell = accumulated<Operand>(accumulates ? cell : 0, sums[row]);
      }
    }
  }
  count_macs<Operand>(warp, shape.rows() * shape.columns() * DEPTH);
}
