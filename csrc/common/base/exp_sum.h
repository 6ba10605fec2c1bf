// The denominator of a softmax, in a form that cannot overflow.
#pragma once

#include <cmath>

#include "common/base/math.h"

namespace mmops {

// On a GPU, the hardware's exponential, which halves the instructions. Its error grows with the argument, as
// does that of the subtraction before it.
template <class Real>
MMOPS_HOST_DEVICE Real exp_of(Real x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) return __expf(x);
#endif
  return std::exp(x);
}

// The state of an online softmax: `top` is the largest x so far, and `sum` is the sum of exp(x - top).
template <class Real>
struct ExpSum {
  Real top, sum;

  MMOPS_HOST_DEVICE static ExpSum none() { return {Real(-INFINITY), 0}; }

  MMOPS_HOST_DEVICE ExpSum operator+(ExpSum other) const {
    // The difference of two infinities would be NaN.
    const Real scale = exp_of(top == other.top ? 0 : -std::abs(top - other.top));
    return top > other.top ? ExpSum{top, sum + other.sum * scale}
                           : ExpSum{other.top, other.sum + sum * scale};
  }
};

}  // namespace mmops
