// An operand of wgmma or tcgen05.mma, which a descriptor locates in shared memory.
#pragma once

#include "mma.h"

constexpr int MOST_COLUMNS = 256;  // of B, in either instruction

// A vector here runs along the depth: it is a row of A, or a column of B.
template <class Operand>
class SharedMatrix {
 public:
  static constexpr int UNSWIZZLED = 16;

  SharedMatrix(Warp& warp, u64 descriptor, int swizzle_bytes, bool transposed)
      : warp_(warp),
        start_(field(descriptor, 0)),
        leading_bytes_(field(descriptor, 16)),
        stride_bytes_(field(descriptor, 32)),
        swizzle_bytes_(swizzle_bytes),
        transposed_(transposed) {
    if (transposed && swizzle_bytes == UNSWIZZLED) {
      std::swap(leading_bytes_, stride_bytes_);
    }
  }

  void read_vector(int index, float* values) const {
    if (transposed_) {
      read_scattered(index, values);
    } else {
      read_contiguous(index, values);
    }
  }

  // Reads 16 rows of A.
  void read_tile(int first_row, Column* a) const {
    for (int row = 0; row < TILE_ROWS; row++) {
      float values[DEPTH];
      read_vector(first_row + row, values);
      for (int depth = 0; depth < DEPTH; depth++) {
        a[depth][row] = values[depth];
      }
    }
  }

 private:
  static constexpr int DEPTH = FULL_DEPTH<Operand>;
  static constexpr int CHUNK_BYTES = 16;  // what a swizzle moves as one

  static u32 field(u64 descriptor, int first_bit) {
    return (descriptor >> first_bit & 0x3FFF) * CHUNK_BYTES;
  }

  static float widened(Operand value) {
    if constexpr (IS_INT8<Operand>) {
      return value;
    } else {
      return from_half(value.bits);
    }
  }

  const Operand* swizzled(u32 address, int bytes) const {
    u32 chunk_flips = address >> 7 & (swizzle_bytes_ / CHUNK_BYTES - 1);
    u8* place = checked_shared(warp_, address ^ chunk_flips * CHUNK_BYTES, bytes);
    return reinterpret_cast<const Operand*>(place);
  }

  void read_contiguous(int index, float* values) const {
    constexpr int PER_CHUNK = CHUNK_BYTES / sizeof(Operand);
    u32 first = start_ + index / 8 * stride_bytes_ + index % 8 * swizzle_bytes_;
    u32 chunk_step = swizzle_bytes_ == UNSWIZZLED ? leading_bytes_ : CHUNK_BYTES;
    for (int chunk = 0; chunk < DEPTH / PER_CHUNK; chunk++) {
      const Operand* elements = swizzled(first + chunk * chunk_step, CHUNK_BYTES);
      for (int at = 0; at < PER_CHUNK; at++) {
        values[chunk * PER_CHUNK + at] = widened(elements[at]);
      }
    }
  }

  void read_scattered(int index, float* values) const {
    int byte = index * sizeof(Operand);
    u32 first = start_ + byte % swizzle_bytes_ + byte / swizzle_bytes_ * leading_bytes_;
    for (int depth = 0; depth < DEPTH; depth++) {
      u32 address = first + depth % 8 * swizzle_bytes_ + depth / 8 * stride_bytes_;
      values[depth] = widened(*swizzled(address, sizeof(Operand)));
    }
  }

  Warp& warp_;
  u32 start_;
  u32 leading_bytes_;
  u32 stride_bytes_;
  int swizzle_bytes_;
  bool transposed_;
};
