// The statistic of a softmax, as a reducer whose state is not a single number.
#pragma once

#include <cmath>

#include "common/reduce/reducers.h"

namespace mmops {

// log(sum(exp(x))) in one pass. The sum is kept relative to the largest value so far, and so cannot overflow.
template <class T>
struct LogSumExp : ReducerTraits<T> {
  struct State {
    float top, sum;
  };
  static constexpr bool kIsDefined = std::is_same_v<T, float>;

  constexpr LogSumExp(ReduceKind) {}

  MMOPS_HOST_DEVICE State identity() const { return {-INFINITY, 0}; }
  MMOPS_HOST_DEVICE State add(State state, float value) const { return merge(state, {value, 1}); }
  MMOPS_HOST_DEVICE State merge(State a, State b) const {
    if (a.top == b.top) return {a.top, a.sum + b.sum};  // the difference of two infinities would be NaN
    const State high = a.top > b.top ? a : b, low = a.top > b.top ? b : a;
    return {high.top, high.sum + low.sum * expf(low.top - high.top)};
  }
  MMOPS_HOST_DEVICE float finish(State state, float, int64_t) const { return state.top + logf(state.sum); }
};

}  // namespace mmops
