// The denominator of a softmax, in a form that cannot overflow.
#pragma once

#include <cmath>

#include "common/base/math.h"

namespace mmops {

// The state of an online softmax: `top` is the largest x so far, and `sum` is the sum of exp(x - top).
template <class Real>
struct ExpSum {
  Real top, sum;

  MMOPS_HOST_DEVICE static ExpSum none() { return {Real(-INFINITY), 0}; }

  MMOPS_HOST_DEVICE ExpSum operator+(ExpSum other) const {
    if (top == other.top) return {top, sum + other.sum};  // the difference of two infinities would be NaN
    const ExpSum high = top > other.top ? *this : other, low = top > other.top ? other : *this;
    return {high.top, high.sum + low.sum * std::exp(low.top - high.top)};
  }
};

}  // namespace mmops
