// Dot products of pairs of rows.
#pragma once

#include "common/base/context.h"
#include "common/base/operands.h"

namespace mmops {

// out[e] = the dot product of a[a_index[e]] and b[b_index[e]], or zero if either index is negative: the
// gradient of a weight. Without `a_index`, each row of `a` serves `per_row` consecutive entries.
struct RowDots {
  Dtype dtype;
  int64_t row_bytes;
  Rows a, b;
  Indices a_index, b_index;
  FastDivmod per_row;
  char* out;  // contiguous accumulators

  struct Pair {
    Row a, b;
  };

  MMOPS_HOST_DEVICE Pair operator()(int64_t e, const Faults& faults) const {
    const int64_t i = a_index ? a_index[e] : per_row.div(e), j = b_index[e];
    if (i < 0 || j < 0 || !faults.check(FaultKind::kIndex, i, a.count) ||
        !faults.check(FaultKind::kIndex, j, b.count))
      return {};
    return {a[i], b[j]};
  }
};

namespace cpu {
void run(const RowDots& job, const Context& context);
}
namespace cuda {
void run(const RowDots& job, const Context& context);
}

}  // namespace mmops
