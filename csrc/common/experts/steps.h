// The steps before and after a grouped product.
#pragma once

#include "common/base/faults.h"
#include "common/base/operands.h"

namespace mmops {

// Where each group of a plan ends. Faulty offsets are reported, and give ends that are in order and in range.
// Each step reads all the offsets before its own: there are no more than there are matrices of weights.
struct GroupEnds {
  Indices offsets;
  int64_t rows;
  int32_t* ends;

  MMOPS_HOST_DEVICE void operator()(int64_t group, const Faults& faults) const {
    if (group == 0 && offsets[0] != 0) faults.report(FaultKind::kOffset, offsets[0], 0);
    checked_span(offsets[group], offsets[group + 1], rows, faults);
    int64_t end = 0;
    for (int64_t g = 0; g <= group; ++g) end = max(end, offsets[g + 1]);
    ends[group] = min(end, rows);
  }
};

// Zeroes the contiguous rows past the last group, which a product leaves unwritten. A warp takes a row.
struct ZeroUnusedRows {
  static constexpr int kStepsPerRow = 32;

  const int32_t* last_end;  // null if there is no group
  uint16_t* rows;
  int64_t width;  // in those units

  MMOPS_HOST_DEVICE void operator()(int64_t step, const Faults&) const {
    const int64_t row = step / kStepsPerRow;
    if (last_end && row < *last_end) return;
    for (int64_t i = step % kStepsPerRow; i < width; i += kStepsPerRow) rows[row * width + i] = 0;
  }
};

}  // namespace mmops
