// The arithmetic of the row reducer, which both devices share.
//
// A reducer folds the values of one column into a state of its own choosing:
//
//   using Element, State;
//   static constexpr bool kIsDefined;                          // for this element type
//   State identity() const;
//   State add(State, Value) const;                             // Value is Accumulator<Element>
//   State merge(State, State) const;                           // must be associative
//   Value finish(State, Value base, int64_t length) const;
#pragma once

#include <limits>

#include "common/base/scalars.h"

namespace mmops {

// Chooses between variants of one reducer at run time, where that costs less than another set of kernels.
enum class ReduceKind : uint8_t {
  kSum,  // base + the sum of weight * row
  kMean,
  kMax,
  kMin,
  // The derivatives of max and min. An element of a row ties if rivals[row] equals own[target] there.
  kTieSum,    // the sum of the elements that tie
  kTieShare,  // base divided by the number that tie
};

// Reducers derive from this, and override what they need.
template <class T>
struct ReducerTraits {
  using Element = T;
  using Value = Accumulator<T>;
  static constexpr bool kComparesRows = false;     // it has `term`, which makes the value to add
  static constexpr bool kAddsFaultyAsZero = true;  // a faulty row reads as zeros; false just skips it
};

template <class T>
struct Sum : ReducerTraits<T> {
  using State = Accumulator<T>;
  static constexpr bool kIsDefined = !std::is_same_v<T, int8_t>;  // see `Reduction::element_dtype`
  static constexpr bool kAddsFaultyAsZero = false;

  ReduceKind kind;

  constexpr Sum(ReduceKind kind) : kind(kind) {}

  MMOPS_HOST_DEVICE State identity() const { return State(0); }
  MMOPS_HOST_DEVICE State add(State sum, State value) const { return mmops::add(sum, value); }
  MMOPS_HOST_DEVICE State merge(State a, State b) const { return add(a, b); }
  MMOPS_HOST_DEVICE State finish(State sum, State base, int64_t length) const {
    if constexpr (!std::is_integral_v<T>)
      if (kind == ReduceKind::kMean && length > 0) return sum / length;
    return add(base, sum);
  }
};

// The maximum or the minimum. NaN wins.
template <class T>
struct Extreme : ReducerTraits<T> {
  using State = Accumulator<T>;
  using Limits = std::numeric_limits<std::conditional_t<kIsComplex<T>, float, State>>;
  static constexpr bool kIsDefined = !kIsComplex<T>;
  static constexpr auto kTop = Limits::has_infinity ? Limits::infinity() : Limits::max();
  static constexpr auto kBottom = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();

  ReduceKind kind;

  constexpr Extreme(ReduceKind kind) : kind(kind) {}

  MMOPS_HOST_DEVICE State identity() const { return kind == ReduceKind::kMax ? State(kBottom) : State(kTop); }
  MMOPS_HOST_DEVICE State add(State a, State b) const {
    return (kind == ReduceKind::kMax ? b > a : b < a) || b != b ? b : a;
  }
  MMOPS_HOST_DEVICE State merge(State a, State b) const { return add(a, b); }
  MMOPS_HOST_DEVICE State finish(State extreme, State, int64_t length) const {
    return length > 0 ? extreme : 0;
  }
};

// The derivatives of `Extreme`: sums over the elements that equal their segment's extreme.
template <class T>
struct Ties : Sum<T> {
  using State = Accumulator<T>;
  using Sum<T>::Sum;
  static constexpr bool kIsDefined = kIsReal<T>, kComparesRows = true;

  // NaN ties with NaN: it is what a maximum over it returns.
  MMOPS_HOST_DEVICE State term(State value, State rival, State own) const {
    if (rival != own && (rival == rival || own == own)) return 0;
    return this->kind == ReduceKind::kTieShare ? 1 : value;
  }
  MMOPS_HOST_DEVICE State finish(State sum, State base, int64_t) const {
    return this->kind == ReduceKind::kTieShare && sum != 0 ? base / sum : sum;
  }
};

}  // namespace mmops
