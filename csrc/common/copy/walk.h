// From a flat index to a place in a strided copy.
#pragma once

#include <cassert>

#include "common/base/math.h"
#include "common/copy/strided_copy.h"

namespace mmops {

// The axes along which a tile can be cut short. See Note [Tiles] in tile_plan.h.
constexpr int kCuts = 3;

// A place in a copy, or the step from one place to the next. Every field is linear in the coordinates.
struct Offset {
  int64_t source, target;  // bytes into a tensor
  int32_t tensor;          // which tensor of the list
  int32_t staged;          // bytes into the staging buffer
  int32_t cut[kCuts];      // the coordinate along each cut axis

  MMOPS_HOST_DEVICE void advance(const Offset& step, uint32_t times = 1) {
    source += times * step.source;
    target += times * step.target;
    tensor += times * step.tensor;
    staged += times * step.staged;
    for (int c = 0; c < kCuts; ++c) cut[c] += times * step.cut[c];
  }
};

// The step over `count` entries of `axis`.
inline Offset step_along(const Axis& axis, int64_t count = 1) {
  Offset step{};
  if (axis.source != kAcrossTensors) step.source = count * axis.source;
  if (axis.target != kAcrossTensors) step.target = count * axis.target;
  if (axis.source == kAcrossTensors || axis.target == kAcrossTensors) step.tensor = count;
  return step;
}

// Numbers the points of a box, first axis fastest. There are fewer than 2^kBits of them, so by default
// there is room for as many axes as they can have.
template <int kBits, int kAxes = kBits - 1>
class Walk {
 public:
  void add_axis(int64_t extent, const Offset& step) {
    if (extent == 1) return;
    assert(rank_ < kAxes && count_ * extent < int64_t(1) << kBits);
    extents_[rank_] = FastDivmod(extent);
    steps_[rank_++] = step;
    count_ *= extent;
  }

  int rank() const { return rank_; }
  MMOPS_HOST_DEVICE int count() const { return count_; }

  MMOPS_HOST_DEVICE Offset operator[](uint32_t index) const {
    Offset at{};
    MMOPS_KEEP_LOOP
    for (int axis = 0; axis < rank_; ++axis) {
      const uint32_t rest = extents_[axis].div(index);
      at.advance(steps_[axis], index - rest * extents_[axis].divisor());
      index = rest;
    }
    return at;
  }

 private:
  int rank_ = 0, count_ = 1;
  FastDivmod extents_[kAxes];
  Offset steps_[kAxes];
};

}  // namespace mmops
