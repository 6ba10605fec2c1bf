#include "common/layers/gated_activation.h"

#include "cpu/layers/arithmetic.h"

namespace mmops::cpu {
namespace {

template <class Job, Activation kKind, class Real>
MMOPS_WIDELY_VECTORIZED void compute(Real (*__restrict buffers)[kRun], int64_t count) {
  for (int64_t c = 0; c < count; ++c) {
    Real in[Job::kInputs], out[Job::kOutputs];
    for (int i = 0; i < Job::kInputs; ++i) in[i] = buffers[Job::kOutputs + i][c];
    Job::apply(activate<kKind, Math>(in[0]), in, out);
    for (int i = 0; i < Job::kOutputs; ++i) buffers[i][c] = out[i];
  }
}

template <class T, class Job>
void run_gate(const Job& job) {
  constexpr int kOperands = Job::kOutputs + Job::kInputs;
  const auto& space = job.space;
  const int64_t runs = ceil_div(space.columns, kRun);
  at::parallel_for(
      0, space.rows * runs, grain_of(min(space.columns, kRun) * 8), [&](int64_t first, int64_t last) {
        Accumulator<T> buffers[kOperands][kRun];
        for (int64_t item = first; item < last; ++item) {
          const auto row = space[item / runs];
          const int64_t column = item % runs * kRun, count = min(kRun, space.columns - column);
          const auto start = [&](int i) { return row.of[i] + column * space.column_strides[i]; };
          for (int i = Job::kOutputs; i < kOperands; ++i)
            widen<T>(start(i), space.column_strides[i], count, buffers[i]);
          // The memory would idle during the arithmetic, so the next run, which usually follows, is fetched.
          for (int i = 0; i < kOperands; ++i)
            for (int64_t byte = 0; byte < kRun * int64_t(sizeof(T)); byte += kLineBytes)
              __builtin_prefetch(start(i) + count * sizeof(T) + byte);
          visit_activation(job.activation, [&](auto kind) { compute<Job, kind>(buffers, count); });
          for (int i = 0; i < Job::kOutputs; ++i)
            narrow<T>(buffers[i], count, start(i), space.column_strides[i]);
        }
      });
}

}  // namespace

void run(const GateForward& job, const Context&) {
  visit_float(job.dtype, [&](auto type) { run_gate<typename decltype(type)::type>(job); });
}

void run(const GateBackward& job, const Context&) {
  visit_float(job.dtype, [&](auto type) { run_gate<typename decltype(type)::type>(job); });
}

void run(const GateAndBackward& job, const Context&) {
  visit_float(job.dtype, [&](auto type) { run_gate<typename decltype(type)::type>(job); });
}

}  // namespace mmops::cpu
