// How a strided copy with long rows is walked: row by row, in the target's order.
#pragma once

#include <optional>

#include "common/copy/walk.h"

namespace mmops {

struct RowPlan {
  // A plan travels as kernel parameters, and each KB of those costs the host about 0.3 microseconds.
  static constexpr int kAxes = 8;

  Walk<31, kAxes> rows;
  int64_t row_bytes;
  int64_t source_span;  // from the first byte of a source tensor to its last
  bool aligned;         // whether every row is made of aligned vectors, on both sides
  int vecs;             // the most aligned vectors that a row touches
};

// Nothing if tiles are faster, if the rows lie along too many axes, or if they hold more vectors than 32-bit
// arithmetic can count.
std::optional<RowPlan> plan_rows(const StridedCopy& copy);

}  // namespace mmops
