// The rows that the operands of a layer op have in common.
#pragma once

#include "common/base/scalars.h"

namespace mmops {

// kCount tensors that broadcast to one shape, as rows along its last dimension. Strides are in bytes.
template <int kCount>
struct RowSpace {
  static constexpr int kMaxAxes = 8;

  struct Axis {
    WideDivmod extent;
    int64_t strides[kCount];
  };
  struct Starts {
    char* of[kCount];
  };

  Starts first;  // null for an operand that is absent
  int64_t column_strides[kCount];
  int64_t columns, rows = 1;
  int rank = 0;
  Axis axes[kMaxAxes];  // innermost first

  MMOPS_HOST_DEVICE Starts operator[](int64_t row) const {
    Starts starts = first;
    MMOPS_KEEP_LOOP
    for (int a = 0; a < rank; ++a) {
      const int64_t outer = a + 1 < rank ? axes[a].extent.div(row) : 0,
                    index = row - outer * axes[a].extent.divisor();
      for (int i = 0; i < kCount; ++i) starts.of[i] += index * axes[a].strides[i];
      row = outer;
    }
    return starts;
  }

  // Removes an axis and returns it. The rows that remain are those at its index 0.
  Axis remove(int axis) {
    const Axis removed = axes[axis];
    for (--rank; axis < rank; ++axis) axes[axis] = axes[axis + 1];
    rows /= removed.extent.divisor();
    return removed;
  }

  // For elementwise ops: merges the innermost axis into the columns, if it continues them in every operand.
  void join_rows() {
    for (int i = 0; i < kCount; ++i)
      if (rank == 0 || axes[0].strides[i] != columns * column_strides[i]) return;
    columns *= remove(0).extent.divisor();
  }

  // The most elements of an operand that an aligned vector can hold, if that number must divide `span`.
  int vector_size(int operand, int element_bytes, int64_t span) const {
    if (!first.of[operand]) return kVecBytes / element_bytes;
    if (column_strides[operand] != element_bytes) return 1;
    uint64_t bits = reinterpret_cast<uintptr_t>(first.of[operand]) | span * element_bytes;
    for (int a = 0; a < rank; ++a) bits |= axes[a].strides[operand];
    return access_width(bits) / element_bytes;
  }

  // The same for all operands, which then have one dtype.
  int vector_size(int element_bytes) const {
    int size = kVecBytes;
    for (int i = 0; i < kCount; ++i) size = min(size, vector_size(i, element_bytes, columns));
    return size;
  }
};

}  // namespace mmops
