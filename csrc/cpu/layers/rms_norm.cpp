#include "common/layers/rms_norm.h"

#include "cpu/layers/arithmetic.h"

namespace mmops::cpu {
namespace {

// The weight's gradient is summed in up to this many parts, so its bits do not depend on the thread count.
constexpr int64_t kParts = 64;

template <class T>
Scratch<Accumulator<T>> tabulate(const NormFactors& factors, int64_t columns) {
  Scratch<Accumulator<T>> table(columns);
  for (int64_t c = 0; c < columns; ++c) table[c] = factors.get<T>(c);
  return table;
}

template <class Real>
MMOPS_VECTORIZED void normalize(Real* __restrict x, const Real* factors, int64_t columns, Real eps) {
  const Real r = 1 / std::sqrt(sum_of<Real>(columns, [&](int64_t c) { return x[c] * x[c]; }) / columns + eps);
  for (int64_t c = 0; c < columns; ++c) x[c] = x[c] * r * factors[c];
}

// Turns `grad` into the gradient of `x`, and adds to that of the weight if it is wanted.
template <class Real>
MMOPS_VECTORIZED void differentiate(const Real* x, Real* __restrict grad, const Real* factors,
                                    Real* __restrict weight_grad, int64_t columns, Real eps) {
  const Real r = 1 / std::sqrt(sum_of<Real>(columns, [&](int64_t c) { return x[c] * x[c]; }) / columns + eps);
  const Real projection =
      sum_of<Real>(columns, [&](int64_t c) { return grad[c] * factors[c] * x[c]; }) * r / columns;
  if (weight_grad)
    for (int64_t c = 0; c < columns; ++c) weight_grad[c] += grad[c] * (x[c] * r);
  for (int64_t c = 0; c < columns; ++c) grad[c] = r * (grad[c] * factors[c] - x[c] * r * projection);
}

template <class T>
void forward(const RmsNorm& job) {
  using Acc = Accumulator<T>;
  const RowSpace<2>& space = job.space;
  const int64_t columns = space.columns;
  const Scratch<Acc> factors = tabulate<T>(job.factors, columns);
  at::parallel_for(0, space.rows, grain_of(columns * sizeof(T)), [&](int64_t first, int64_t last) {
    const Scratch<Acc> x(columns);
    for (int64_t r = first; r < last; ++r) {
      const auto row = space[r];
      widen<T>(row.of[RmsNorm::kX], space.column_strides[RmsNorm::kX], columns, x.get());
      normalize<Acc>(x.get(), factors.get(), columns, job.eps);
      narrow<T>(x.get(), columns, row.of[RmsNorm::kOut], space.column_strides[RmsNorm::kOut]);
    }
  });
}

template <class T>
void backward(const RmsNormBackward& job) {
  using Acc = Accumulator<T>;
  using Job = RmsNormBackward;
  const RowSpace<3>& space = job.space;
  const int64_t columns = space.columns,
                parts = min(kParts, ceil_div(space.rows, grain_of(columns * sizeof(T))));
  const Scratch<Acc> factors = tabulate<T>(job.factors, columns),
                     partials(job.weight_grad ? parts * columns : 0);
  at::parallel_for(0, parts, 1, [&](int64_t first, int64_t last) {
    const Scratch<Acc> x(columns), grad(columns);
    for (int64_t part = first; part < last; ++part) {
      Acc* partial = job.weight_grad ? &partials[part * columns] : nullptr;
      if (partial) std::fill_n(partial, columns, 0);
      for (int64_t r = space.rows * part / parts; r < space.rows * (part + 1) / parts; ++r) {
        const auto row = space[r];
        widen<T>(row.of[Job::kX], space.column_strides[Job::kX], columns, x.get());
        widen<T>(row.of[Job::kGrad], space.column_strides[Job::kGrad], columns, grad.get());
        differentiate<Acc>(x.get(), grad.get(), factors.get(), partial, columns, job.eps);
        narrow<T>(grad.get(), columns, row.of[Job::kXGrad], space.column_strides[Job::kXGrad]);
      }
    }
  });
  if (!job.weight_grad) return;
  for (int64_t part = 1; part < parts; ++part)
    for (int64_t c = 0; c < columns; ++c) partials[c] += partials[part * columns + c];
  for (int64_t c = 0; c < columns; ++c) job.factors.store_gradient<T>(job.weight_grad, c, partials[c]);
}

}  // namespace

void run(const RmsNorm& job, const Context&) {
  visit_float(job.dtype, [&](auto type) { forward<typename decltype(type)::type>(job); });
}

void run(const RmsNormBackward& job, const Context&) {
  visit_float(job.dtype, [&](auto type) { backward<typename decltype(type)::type>(job); });
}

}  // namespace mmops::cpu
