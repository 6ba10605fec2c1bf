// From a flat position to a byte offset, for any strides.
#pragma once

#include "common/base/math.h"

namespace mmops {

constexpr int kMaxAxes = 16;

// Strided axes, innermost first, with neighbours merged wherever one stride spans both.
struct Axes {
  int rank = 0;
  int64_t stride[kMaxAxes] = {};  // next to the rank: most kernels read only those two, from one cache line
  int64_t size[kMaxAxes] = {};

  static Axes of_bytes(int64_t bytes) { return {1, {1}, {bytes}}; }

  // Adds an axis of two or more entries outside the others. False if it neither merges nor fits.
  [[nodiscard]] bool push(int64_t extent, int64_t step) {
    if (rank > 0 && step == size[rank - 1] * stride[rank - 1]) {
      size[rank - 1] *= extent;
      return true;
    }
    if (rank == kMaxAxes) return false;
    size[rank] = extent;
    stride[rank++] = step;
    return true;
  }

  // The byte offset of `position`. One axis is the usual case; more go out of line, to keep kernels small.
  MMOPS_HOST_DEVICE int64_t offset(int64_t position) const {
    return rank <= 1 ? position * stride[0] : outlined_walk(position);
  }

  // The same, inline, for callers that usually have several axes. There must be at least one.
  MMOPS_HOST_DEVICE int64_t walk(int64_t position) const {
    int64_t sum = 0;
    MMOPS_KEEP_LOOP
    for (int axis = 0; axis < rank - 1; ++axis) {
      const int64_t outer = uint64_t(position) / uint64_t(size[axis]);
      sum += (position - outer * size[axis]) * stride[axis];
      position = outer;
    }
    return sum + position * stride[rank - 1];
  }

  MMOPS_OUTLINED int64_t outlined_walk(int64_t position) const { return walk(position); }

  // The offset of the last position.
  int64_t reach() const {
    int64_t sum = 0;
    for (int axis = 0; axis < rank; ++axis) sum += (size[axis] - 1) * stride[axis];
    return sum;
  }

  // The strides from axis `first` outwards, ORed together for `access_width`.
  uint64_t stride_bits(int first = 0) const {
    uint64_t bits = 0;
    for (int axis = first; axis < rank; ++axis) bits |= stride[axis];
    return bits;
  }

  bool operator==(const Axes& other) const {
    for (int axis = 0; axis < rank; ++axis)
      if (size[axis] != other.size[axis] || stride[axis] != other.stride[axis]) return false;
    return rank == other.rank;
  }
};

}  // namespace mmops
