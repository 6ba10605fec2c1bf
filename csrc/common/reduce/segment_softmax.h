// A softmax down each column of each segment, and its backward.
//
// Both fold a segment's rows into one `ExpSum` for each column, and then go over the rows again to write the
// result. Forward, the state is the softmax's denominator. Backward, its top stays 0, so that it is a plain
// sum: the dot product of the softmax and its gradient.
#pragma once

#include "common/base/exp_sum.h"
#include "common/reduce/segments.h"

namespace mmops {

// There is at least one segment and one element. Rows outside every segment become zero.
struct SegmentSoftmax {
  Offsets segments;
  Dtype dtype;
  int64_t row_bytes;
  Rows out, x;
  Rows grad;  // for the backward, whose `x` is the forward's result
};

// What to subtract before taking exponentials. While every x is -inf, so is `top`, and the sum must stay 0.
template <class Real>
MMOPS_HOST_DEVICE Real shift_for(Real top) {
  return top == Real(-INFINITY) ? 0 : top;
}

namespace cpu {
void run(const SegmentSoftmax& job, const Context& context);
}
namespace cuda {
void run(const SegmentSoftmax& job, const Context& context);
}

}  // namespace mmops
