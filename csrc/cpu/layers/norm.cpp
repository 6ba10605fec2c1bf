#include "common/layers/norm.h"

#include "cpu/layers/arithmetic.h"

namespace mmops::cpu {
namespace {

// A parameter's gradient is summed in up to this many parts, so its bits do not depend on the thread count.
constexpr int64_t kParts = 64;

template <class T>
Scratch<Accumulator<T>> tabulate(const NormParameter& parameter, int64_t columns) {
  Scratch<Accumulator<T>> table(columns);
  const auto read = parameter.is_float32 ? widen<Accumulator<T>> : widen<T>;
  if (parameter.data)
    read(parameter.data, parameter.stride, columns, table.get());
  else
    std::fill_n(table.get(), columns, 0);
  if (const Accumulator<T> offset = parameter.offset)
    for (int64_t c = 0; c < columns; ++c) table[c] += offset;
  return table;
}

// One row of each operand.
template <class T>
struct Operands {
  const RowSpace<4>& space;
  RowSpace<4>::Starts row;

  void read(int operand, Accumulator<T>* to) const {
    widen<T>(row.of[operand], space.column_strides[operand], space.columns, to);
  }
  void write(int operand, const Accumulator<T>* from) const {
    narrow<T>(from, space.columns, row.of[operand], space.column_strides[operand]);
  }
};

template <class Real>
MMOPS_WIDELY_VECTORIZED void add_to(Real* __restrict sum, const Real* terms, int64_t columns) {
  for (int64_t c = 0; c < columns; ++c) sum[c] += terms[c];
}

template <class Real>
MMOPS_WIDELY_VECTORIZED void subtract_mean(Real* x, int64_t columns) {
  const Real mean = sum_of<Real>(columns, [&](int64_t c) { return x[c]; }) / columns;
  for (int64_t c = 0; c < columns; ++c) x[c] -= mean;
}

// See Note [Centring twice].
template <class Real>
void centre(Real* x, int64_t columns) {
  subtract_mean(x, columns);
  subtract_mean(x, columns);
}

template <class Real>
__attribute__((always_inline)) inline Real inverse_rms(const Real* x, int64_t columns, Real eps) {
  return 1 / std::sqrt(sum_of<Real>(columns, [&](int64_t c) { return x[c] * x[c]; }) / columns + eps);
}

template <class Real>
MMOPS_WIDELY_VECTORIZED void normalize(Real* __restrict x, const Real* weight, int64_t columns, Real eps) {
  const Real r = inverse_rms(x, columns, eps);
  for (int64_t c = 0; c < columns; ++c) x[c] = x[c] * r * weight[c];
}

// Turns `grad` into the gradient of `normalize`'s x, and adds to that of the weight if it is wanted.
template <class Real>
MMOPS_WIDELY_VECTORIZED void differentiate(const Real* x, Real* __restrict grad, const Real* weight,
                                           Real* __restrict weight_grad, int64_t columns, Real eps) {
  const Real r = inverse_rms(x, columns, eps);
  const Real projection =
      sum_of<Real>(columns, [&](int64_t c) { return grad[c] * weight[c] * x[c]; }) * r / columns;
  if (weight_grad)
    for (int64_t c = 0; c < columns; ++c) weight_grad[c] += grad[c] * (x[c] * r);
  for (int64_t c = 0; c < columns; ++c) grad[c] = r * (grad[c] * weight[c] - x[c] * r * projection);
}

template <class T>
void forward(const Norm& job) {
  using Acc = Accumulator<T>;
  const int64_t columns = job.space.columns;
  const Scratch<Acc> weight = tabulate<T>(job.weight, columns),
                     bias = tabulate<T>(job.bias, job.bias.data ? columns : 0),
                     shift = tabulate<T>(job.shift, job.shift.data ? columns : 0);
  at::parallel_for(0, job.space.rows, grain_of(columns * sizeof(T)), [&](int64_t first, int64_t last) {
    const Scratch<Acc> x(columns), residual(job.adds() ? columns : 0);
    for (int64_t r = first; r < last; ++r) {
      const Operands<T> row{job.space, job.space[r]};
      row.read(Norm::kX, x.get());
      if (job.adds()) {
        row.read(Norm::kResidual, residual.get());
        add_to(x.get(), residual.get(), columns);
        row.write(Norm::kSum, x.get());
        row.read(Norm::kSum, x.get());  // as it was rounded
      }
      if (job.shift.data) {
        std::copy_n(x.get(), columns, residual.get());
        add_to(residual.get(), shift.get(), columns);
        row.write(Norm::kSum, residual.get());
      }
      if (job.centres) centre(x.get(), columns);
      normalize<Acc>(x.get(), weight.get(), columns, job.eps);
      if (job.bias.data) add_to(x.get(), bias.get(), columns);
      row.write(Norm::kOut, x.get());
    }
  });
}

template <class T>
void backward(const NormBackward& job) {
  using Acc = Accumulator<T>;
  using Job = NormBackward;
  const int64_t rows = job.space.rows, columns = job.space.columns, part_size = job.summed() * columns,
                parts = min(kParts, ceil_div(rows, grain_of(columns * sizeof(T))));
  const Scratch<Acc> weight = tabulate<T>(job.weight, columns), partials(parts * part_size);
  const auto partial = [&](int64_t part, int parameter) {
    return job.parameter_grads[parameter].data ? &partials[part * part_size + parameter * columns] : nullptr;
  };
  at::parallel_for(0, parts, 1, [&](int64_t first, int64_t last) {
    const Scratch<Acc> x(columns), grad(columns);
    for (int64_t part = first; part < last; ++part) {
      std::fill_n(partials.get() + part * part_size, part_size, 0);
      for (int64_t r = rows * part / parts; r < rows * (part + 1) / parts; ++r) {
        const Operands<T> row{job.space, job.space[r]};
        row.read(Job::kX, x.get());
        row.read(Job::kGrad, grad.get());
        if (Acc* bias_grad = partial(part, Job::kBias)) add_to(bias_grad, grad.get(), columns);
        if (job.centres) centre(x.get(), columns);
        differentiate<Acc>(x.get(), grad.get(), weight.get(), partial(part, Job::kWeight), columns, job.eps);
        if (job.centres) subtract_mean(grad.get(), columns);
        if (job.adds()) {
          row.read(Job::kSumGrad, x.get());
          add_to(grad.get(), x.get(), columns);
        }
        row.write(Job::kXGrad, grad.get());
      }
    }
  });
  for (const int parameter : {Job::kWeight, Job::kBias}) {
    Acc* total = partial(0, parameter);
    if (!total) continue;
    for (int64_t part = 1; part < parts; ++part) add_to(total, partial(part, parameter), columns);
    for (int64_t c = 0; c < columns; ++c) job.parameter_grads[parameter].store<T>(c, total[c]);
  }
}

}  // namespace

void run(const Norm& job, const Context&) {
  visit_float(job.dtype, [&](auto type) { forward<typename decltype(type)::type>(job); });
}

void run(const NormBackward& job, const Context&) {
  visit_float(job.dtype, [&](auto type) { backward<typename decltype(type)::type>(job); });
}

}  // namespace mmops::cpu
