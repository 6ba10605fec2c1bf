// What the CPU's layer kernels share. They widen a run of columns into a buffer, compute there in loops that
// the compiler vectorizes, and round the results back.
#pragma once

#include <cmath>
#include <cstring>

#include "cpu/base/rows.h"

namespace mmops::cpu {

// The columns in a buffer. A few such fit in L1.
constexpr int64_t kRun = 512;

template <class T>
MMOPS_WIDELY_VECTORIZED void widen(const char* from, int64_t stride, int64_t count,
                                   Accumulator<T>* __restrict to) {
  if (stride == sizeof(T))
    for (int64_t i = 0; i < count; ++i) to[i] = reinterpret_cast<const T*>(from)[i];
  else
    for (int64_t i = 0; i < count; ++i) to[i] = *reinterpret_cast<const T*>(from + i * stride);
}

template <class T>
MMOPS_WIDELY_VECTORIZED void narrow(const Accumulator<T>* __restrict from, int64_t count, char* to,
                                    int64_t stride) {
  if (stride == sizeof(T))
    for (int64_t i = 0; i < count; ++i) reinterpret_cast<T*>(to)[i] = T(from[i]);
  else
    for (int64_t i = 0; i < count; ++i) *reinterpret_cast<T*>(to + i * stride) = T(from[i]);
}

// The sum of `term(i)` over [0, count), in a fixed order that vectorizes.
template <class Real, class Term>
__attribute__((always_inline)) inline Real sum_of(int64_t count, Term term) {
  constexpr int kSums = 64;  // several vectors, so that no addition waits for the one before
  Real sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums <= count; i += kSums)
    for (int s = 0; s < kSums; ++s) sums[s] += term(i + s);
  for (int s = 0; s < count - i; ++s) sums[s] += term(i + s);
#pragma GCC unroll 8
  for (int half = kSums / 2; half > 0; half /= 2)
    for (int s = 0; s < half; ++s) sums[s] += sums[s + half];
  return sums[0];
}

// The C library's float functions are calls, which stop a loop from being vectorized.
struct Math {
  template <class Real>
  __attribute__((always_inline)) static Real reciprocal(Real x) {
    return 1 / x;
  }

  static double exp(double x) { return std::exp(x); }
  static double erf(double x) { return std::erf(x); }

  // Within 2 ulp: x = n ln 2 + r, and a Taylor series in r. It flushes results below 1e-37 to zero.
  __attribute__((always_inline)) static float exp(float x) {
    constexpr float kLowest = -86, kHighest = 88.72f, kRounder = 3 << 22;
    const float inside = x < kLowest ? kLowest : x > kHighest ? kHighest : x;
    const float shifted = inside * 1.44269504f + kRounder, n = shifted - kRounder;  // n is in the low bits
    const float r = inside - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1.f / 5040;
    for (const float factor : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
      series = series * r + factor;
    uint32_t bits;
    std::memcpy(&bits, &shifted, sizeof(bits));
    bits = (bits + 126) << 23;
    float half_power;  // 2^(n - 1): 2^128 is no float
    std::memcpy(&half_power, &bits, sizeof(bits));
    const float result = 2 * series * half_power;
    return x < kLowest ? 0 : x > kHighest ? INFINITY : result;
  }

  // Formula 7.1.26 of Abramowitz and Stegun, whose absolute error is below 1.5e-7.
  __attribute__((always_inline)) static float erf(float x) {
    const float t = 1 / (1 + 0.3275911f * std::fabs(x));
    float series = 1.061405429f;
    for (const float factor : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
      series = series * t + factor;
    return std::copysign(1 - series * t * exp(-x * x), x);
  }
};

}  // namespace mmops::cpu
