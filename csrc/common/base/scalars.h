// The element types that can be summed, and the arithmetic on them.
#pragma once

#include <type_traits>

#include "common/base/math.h"

namespace mmops {

enum class Dtype : uint8_t {
  kHalf,
  kBFloat16,
  kFloat,
  kDouble,
  kComplexFloat,
  kComplexDouble,
  kInt8,
  kUInt8,
  kInt16,
  kInt32,
  kInt64,
  kBool,
};

template <class Real>
struct Complex {
  Real re, im;

  Complex() = default;
  MMOPS_HOST_DEVICE constexpr Complex(Real re, Real im = 0) : re(re), im(im) {}

  MMOPS_HOST_DEVICE Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  MMOPS_HOST_DEVICE Complex operator*(Complex z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
  MMOPS_HOST_DEVICE Complex operator/(Real r) const { return {re / r, im / r}; }
};

template <class T>
constexpr bool kIsComplex = std::is_same_v<T, Complex<float>> || std::is_same_v<T, Complex<double>>;

template <class T>
constexpr bool kIsReal = !std::is_integral_v<T> && !kIsComplex<T>;

// The type that sums of T are kept in.
template <class T>
using Accumulator = std::conditional_t<kIsReal<T> && sizeof(T) == 2, float, T>;

// Integers wrap, as they do in PyTorch, and bools add as OR.
template <class T>
MMOPS_HOST_DEVICE T add(T a, T b) {
  if constexpr (std::is_same_v<T, bool>)
    return a | b;
  else if constexpr (std::is_integral_v<T>)
    return T(uint64_t(a) + uint64_t(b));
  else
    return a + b;
}

template <class T>
MMOPS_HOST_DEVICE T multiply(T a, T b) {
  if constexpr (std::is_integral_v<T>)
    return T(uint64_t(a) * uint64_t(b));
  else
    return a * b;
}

template <class T>
struct Type {
  using type = T;
};

// Calls `f(Type<T>{})`. Each device brings its own 16-bit floats.
template <class Half, class BFloat16, class F>
auto visit_dtype(Dtype dtype, F f) {
  switch (dtype) {
    case Dtype::kHalf: return f(Type<Half>{});
    case Dtype::kBFloat16: return f(Type<BFloat16>{});
    case Dtype::kFloat: return f(Type<float>{});
    case Dtype::kDouble: return f(Type<double>{});
    case Dtype::kComplexFloat: return f(Type<Complex<float>>{});
    case Dtype::kComplexDouble: return f(Type<Complex<double>>{});
    case Dtype::kInt8: return f(Type<int8_t>{});
    case Dtype::kUInt8: return f(Type<uint8_t>{});
    case Dtype::kInt16: return f(Type<int16_t>{});
    case Dtype::kInt32: return f(Type<int32_t>{});
    case Dtype::kInt64: return f(Type<int64_t>{});
    default: return f(Type<bool>{});
  }
}

// The same, for a dtype that is known to be a real float.
template <class Half, class BFloat16, class F>
void visit_float(Dtype dtype, F f) {
  visit_dtype<Half, BFloat16>(dtype, [&](auto type) {
    if constexpr (kIsReal<typename decltype(type)::type>) f(type);
  });
}

}  // namespace mmops
