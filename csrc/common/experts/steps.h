// The steps before and after a grouped product.
#pragma once

#include "common/base/pairing.h"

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

struct CheckPairing {
  Pairing plan;
  Indices offsets;

  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults& faults) const {
    plan.check_both(i, offsets[offsets.count - 1], faults);
  }
};

// Zeroes the contiguous rows past the last group, which a product leaves unwritten. There are often none, so
// a few warps take them in turn.
struct ZeroUnusedRows {
  static constexpr int kStepsPerRow = 32, kMostRowsAtOnce = 4096;

  const int32_t* last_end;  // null if there is no group
  char* data;
  int64_t rows, row_bytes;

  int64_t steps() const { return min<int64_t>(rows, kMostRowsAtOnce) * kStepsPerRow; }

  MMOPS_HOST_DEVICE void operator()(int64_t step, const Faults&) const {
    struct alignas(kVecBytes) Wide {
      uint64_t halves[2];
    };
    row_bytes % kVecBytes == 0 ? clear<Wide>(step) : clear<uint16_t>(step);
  }

  template <class Unit>
  MMOPS_HOST_DEVICE void clear(int64_t step) const {
    const int64_t first = (last_end ? max(*last_end, 0) : 0) + step / kStepsPerRow,
                  units = row_bytes / sizeof(Unit);
    for (int64_t row = first; row < rows; row += kMostRowsAtOnce)
      for (int64_t i = step % kStepsPerRow; i < units; i += kStepsPerRow)
        reinterpret_cast<Unit*>(data)[row * units + i] = {};
  }
};

}  // namespace mmops
