// The activations of `gated_activation`. Each device brings its own `Math`, with `exp`, `erf` and
// `reciprocal`.
#pragma once

#include "common/base/math.h"

namespace mmops {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kQuickGelu, kSigmoid };

template <class Real>
struct Activated {
  Real value, slope;  // the activation, and its derivative
};

// Both GELUs are x times a distribution function. In the tanh form that is sigmoid(x * (a + b * x^2)).
constexpr double kGeluTanhA = 1.5957691216057308, kGeluTanhB = kGeluTanhA * 0.044715, kQuickGeluScale = 1.702;
constexpr double kSqrtHalf = 0.7071067811865476, kNormalDensityAtZero = 0.3989422804014327;

template <Activation kKind, class Math, class Real>
MMOPS_HOST_DEVICE Activated<Real> activate(Real x) {
  if constexpr (kKind == Activation::kGelu) {
    const Real below = Real(0.5) * (1 + Math::erf(x * Real(kSqrtHalf)));
    return {x * below, below + x * Real(kNormalDensityAtZero) * Math::exp(Real(-0.5) * x * x)};
  } else {
    Real argument = x, rate = 1;  // the sigmoid's argument, and its derivative by x
    if constexpr (kKind == Activation::kQuickGelu)
      argument = Real(kQuickGeluScale) * x, rate = Real(kQuickGeluScale);
    if constexpr (kKind == Activation::kGeluTanh) {
      argument = x * (Real(kGeluTanhA) + Real(kGeluTanhB) * x * x);
      rate = Real(kGeluTanhA) + Real(3 * kGeluTanhB) * x * x;
    }
    const Real sigmoid = Math::reciprocal(1 + Math::exp(-argument));
    if constexpr (kKind == Activation::kSigmoid) return {sigmoid, sigmoid * (1 - sigmoid)};
    return {x * sigmoid, sigmoid * (1 + x * rate * (1 - sigmoid))};
  }
}

// Calls `f` with the activation as a compile-time constant.
template <class F>
MMOPS_HOST_DEVICE void visit_activation(Activation kind, F f) {
  switch (kind) {
    case Activation::kSilu: return f(std::integral_constant<Activation, Activation::kSilu>{});
    case Activation::kGelu: return f(std::integral_constant<Activation, Activation::kGelu>{});
    case Activation::kGeluTanh: return f(std::integral_constant<Activation, Activation::kGeluTanh>{});
    case Activation::kQuickGelu: return f(std::integral_constant<Activation, Activation::kQuickGelu>{});
    case Activation::kSigmoid: return f(std::integral_constant<Activation, Activation::kSigmoid>{});
  }
}

}  // namespace mmops
