// The statistic of a softmax, as a reducer whose state is not a single number.
#pragma once

#include "common/base/exp_sum.h"
#include "common/reduce/reducers.h"

namespace mmops {

template <class T>
struct LogSumExp : ReducerTraits<T> {
  using Value = Accumulator<T>;
  using State = ExpSum<Value>;
  static constexpr bool kIsDefined = std::is_same_v<T, float>;  // for the whole engine, which only tests run

  constexpr LogSumExp(ReduceKind) {}

  MMOPS_HOST_DEVICE State identity() const { return State::none(); }
  MMOPS_HOST_DEVICE State add(State state, Value value) const { return state + State{value, 1}; }
  MMOPS_HOST_DEVICE State merge(State a, State b) const { return a + b; }
  MMOPS_HOST_DEVICE Value finish(State state, Value, int64_t) const {
    return state.top + std::log(state.sum);
  }
};

}  // namespace mmops
