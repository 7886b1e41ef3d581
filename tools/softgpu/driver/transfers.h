// Loads, stores and asynchronous copies. The first input is the address; a store's values follow.
#pragma once

#include "traffic.h"

enum class Space { GLOBAL, SHARED };
enum class Direction { LOAD, STORE };

// The registers that a load fills, or that a store reads.
struct DataSlots {
  const int* slots;
  int count;
};

template <Direction DIRECTION>
DataSlots data_slots(const Instruction& instruction) {
  if (DIRECTION == Direction::STORE) {
    return {instruction.inputs.data() + 1, int(instruction.inputs.size()) - 1};
  }
  return {instruction.outputs.data(), int(instruction.outputs.size())};
}

// ld and st, of one element or a vector.
template <class Element, Space SPACE, Direction DIRECTION>
void transfer(Warp& warp, const Instruction& instruction) {
  constexpr bool STORES = DIRECTION == Direction::STORE;
  auto [slots, count] = data_slots<DIRECTION>(instruction);
  int bytes = count * sizeof(Element);
  auto* addresses =
      warp.lanes<std::conditional_t<SPACE == Space::GLOBAL, u64, u32>>(instruction.inputs[0]);
  if constexpr (SPACE == Space::GLOBAL) {
    count_global(warp, addresses, instruction.offset, warp.mask,
                 STORES ? Access::STORE : Access::LOAD);
  } else {
    count_shared(warp, addresses, instruction.offset, warp.mask, bytes);
  }
  for (int lane : LanesOf{warp.mask}) {
    u64 address = addresses[lane] + instruction.offset;
    u8* place = SPACE == Space::GLOBAL ? checked_global(warp, address, bytes, STORES)
                                       : checked_shared(warp, address, bytes);
    Element* elements = reinterpret_cast<Element*>(place);
    for (int at = 0; at < count; at++) {
      if (STORES) {
        elements[at] = warp.lanes<Element>(slots[at])[lane];
      } else {
        warp.lanes<Element>(slots[at])[lane] = elements[at];
      }
    }
  }
}

// Inputs: the shared address, the global one, and how many bytes to read. The rest become zeros.
// Nothing is written until a wait demands it, so that a missing wait gives a wrong answer.
inline void copy_async(Warp& warp, const Instruction& instruction) {
  const u32* targets = warp.lanes(instruction.inputs[0]);
  const u64* sources = warp.lanes<u64>(instruction.inputs[1]);
  const u32* bytes_read = warp.lanes(instruction.inputs[2]);
  int bytes = instruction.immediate;
  u32 reading_lanes = 0;
  for (int lane : LanesOf{warp.mask}) {
    PendingCopy copy{u32(targets[lane] + instruction.offset), u32(bytes), {}};
    if (bytes_read[lane]) {
      reading_lanes |= 1u << lane;
      u64 source = sources[lane] + instruction.second_offset;
      memcpy(&copy.data, checked_global(warp, source, bytes, false), bytes_read[lane]);
    }
    warp.copy_groups.back().push_back(copy);
  }
  count_global(warp, sources, instruction.second_offset, reading_lanes, Access::LOAD_PAST_LEVEL1);
  count_shared(warp, targets, instruction.offset, warp.mask, bytes);
}

inline void commit_copies(Warp& warp, const Instruction&) {
  warp.copy_groups.emplace_back();
}

// The immediate says how many committed groups may stay pending.
inline void await_copies(Warp& warp, const Instruction& instruction) {
  while (int(warp.copy_groups.size()) > instruction.immediate + 1) {
    for (const PendingCopy& copy : warp.copy_groups.front()) {
      memcpy(checked_shared(warp, copy.target, copy.bytes), &copy.data, copy.bytes);
    }
    warp.copy_groups.pop_front();
  }
}

constexpr int MATRIX_SIDE = 8;
constexpr int MATRIX_ROW_BYTES = MATRIX_SIDE * sizeof(u16);

// A register's 32 lanes, read in order, are an 8x8 matrix of 16-bit values, row by row.
template <Direction DIRECTION, bool TRANSPOSED>
void move_matrix_row(u16* in_memory, u16* in_register, int row) {
  constexpr bool STORES = DIRECTION == Direction::STORE;
  if (!TRANSPOSED) {
    u16* held = in_register + MATRIX_SIDE * row;
    memcpy(STORES ? in_memory : held, STORES ? held : in_memory, MATRIX_ROW_BYTES);
    return;
  }
  for (int column = 0; column < MATRIX_SIDE; column++) {
    u16& held = in_register[MATRIX_SIDE * column + row];
    if (STORES) {
      in_memory[column] = held;
    } else {
      held = in_memory[column];
    }
  }
}

// ldmatrix and stmatrix. Lanes 8m to 8m + 7 give the addresses of the rows of matrix m.
template <Direction DIRECTION, bool TRANSPOSED>
void move_matrices(Warp& warp, const Instruction& instruction) {
  auto [slots, matrices] = data_slots<DIRECTION>(instruction);
  u32 addressing_lanes = ALL_LANES >> (LANES - MATRIX_SIDE * matrices);
  count_shared(warp, warp.lanes(instruction.inputs[0]), instruction.offset, addressing_lanes,
               MATRIX_ROW_BYTES);
  // All addresses are read first, since a load may overwrite the register that holds them.
  u16* rows[LANES];
  for (int lane = 0; lane < MATRIX_SIDE * matrices; lane++) {
    rows[lane] = reinterpret_cast<u16*>(shared_operand(warp, instruction, lane, MATRIX_ROW_BYTES));
  }
  for (int matrix = 0; matrix < matrices; matrix++) {
    u16* in_register = reinterpret_cast<u16*>(warp.lanes(slots[matrix]));
    for (int row = 0; row < MATRIX_SIDE; row++) {
      move_matrix_row<DIRECTION, TRANSPOSED>(rows[MATRIX_SIDE * matrix + row], in_register, row);
    }
  }
}
