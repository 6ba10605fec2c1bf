#include "common/layers/cross_entropy.h"

#include "cpu/layers/arithmetic.h"

namespace mmops::cpu {
namespace {

// Calls `f(column, logits, count)` for each run of a row, with the logits capped.
template <class T, class F>
void for_each_run(const LogitBlock& block, int64_t row, F f) {
  Accumulator<T> logits[kRun];
  for (int64_t column = 0; column < block.width; column += kRun) {
    const int64_t count = min(kRun, block.width - column);
    widen<T>(reinterpret_cast<const char*>(block.row<T>(row) + column), sizeof(T), count, logits);
    if (block.softcap != 0)
      for (int64_t c = 0; c < count; ++c) logits[c] = block.capped(logits[c]);
    f(column, logits, count);
  }
}

template <class Real>
MMOPS_VECTORIZED ExpSum<Real> exp_sum(const Real* logits, int64_t count) {
  Real top = std::numeric_limits<Real>::lowest();
#pragma omp simd reduction(max : top)
  for (int64_t c = 0; c < count; ++c) top = logits[c] > top ? logits[c] : top;
  return {top, sum_of<Real>(count, [&](int64_t c) { return Math::exp(logits[c] - top); })};
}

// `target` counts from the first of `logits`.
template <class Real>
MMOPS_VECTORIZED void differentiate(Real* __restrict logits, int count, const LogitBlock block,
                                    ExpSum<Real> total, int target, Real grad) {
  const Real scale = 1 / total.sum;
  for (int c = 0; c < count; ++c)
    logits[c] =
        (Math::exp(logits[c] - total.top) * scale - (c == target ? 1 : 0)) * grad * block.slope(logits[c]);
}

template <class F>
void for_each_row(const LogitBlock& block, F f) {
  visit_float(block.dtype, [&](auto type) {
    at::parallel_for(0, block.rows, grain_of(block.width * 8), [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) f(type, row);
    });
  });
}

}  // namespace

void run(const ClassLosses& job, const Context& context) {
  for_each_row(job.logits, [&](auto type, int64_t row) {
    using T = typename decltype(type)::type;
    auto total = ExpSum<Accumulator<T>>::none();
    for_each_run<T>(job.logits, row, [&](int64_t, const auto* logits, int64_t count) {
      total = total + exp_sum(logits, count);
    });
    job.finish_row<T>(row, total, context.faults);
  });
}

void run(const ClassGradients& job, const Context&) {
  const LogitBlock& block = job.logits;
  for_each_row(block, [&](auto type, int64_t row) {
    using T = typename decltype(type)::type;
    using Acc = Accumulator<T>;
    T* out = reinterpret_cast<T*>(job.out) + row * block.pitch;
    const int64_t target = block.targets[row];
    if (!block.counts(target)) return void(std::fill_n(out, block.width, T(0)));
    for_each_run<T>(block, row, [&](int64_t column, Acc* logits, int64_t count) {
      const int64_t place = target - block.first - column;
      differentiate(logits, count, block, reinterpret_cast<const ExpSum<Acc>*>(job.sums)[row],
                    within(place, count) ? place : -1, reinterpret_cast<const Acc*>(job.grads)[row]);
      narrow<T>(logits, count, reinterpret_cast<char*>(out + column), sizeof(T));
    });
  });
}

}  // namespace mmops::cpu
