// Atomic adds of narrow rows, a thread to an element.
#include "cuda/kernels/access.cuh"
#include "cuda/kernels/engines.h"
#include "cuda/kernels/launch.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 4;

template <class T>
__global__ void __launch_bounds__(kThreads)
    scatter_add_kernel(const __grid_constant__ ScatterAdd job, Divisor columns, int rows_per_step,
                       Faults faults) {
  const int row = columns.quotient(threadIdx.x), byte = (threadIdx.x - row * columns.value()) * sizeof(T);
  const int64_t first = int64_t(blockIdx.x) * rows_per_step * kRowsPerThread + row;
  await_stream();
  if (row >= rows_per_step) return;

  T values[kRowsPerThread];
  for (int i = 0; i < kRowsPerThread; ++i)
    if (const int64_t entry = first + i * rows_per_step; entry < job.locator.entries)
      values[i] = load<T>(job.values[entry].at(byte));
  int64_t cells[kRowsPerThread];
  job.locator.find(first, rows_per_step, cells, faults);
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (cells[i] < 0) continue;
    T* target = reinterpret_cast<T*>(job.x[cells[i]].at(byte));
    __builtin_assume(__isGlobal(target));
    atomicAdd(target, values[i]);
  }
}

}  // namespace

cudaError_t scatter_add(const ScatterAdd& job, const Context& context) {
  return job.visit([&](auto type) {
    using T = typename decltype(type)::type;
    const int64_t columns = job.row_bytes / sizeof(T);
    if (columns < 1 || columns > kThreads) return cudaErrorInvalidValue;
    const int rows_per_step = kThreads / columns;
    return launch(scatter_add_kernel<T>,
                  {ceil_div(job.locator.entries, rows_per_step * kRowsPerThread), kThreads}, context.stream,
                  job, Divisor(columns), rows_per_step, context.faults);
  });
}

}  // namespace mmops::cuda
