// Atomic adds of narrow rows, a thread to an element.
#include "common/reduce/scatter_add.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/memory.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 4;

// In PTX, because `atomicAdd` waits for its result in a kernel with a fence, and `Faults::report` has one.
template <class T>
__device__ void add_atomically(char* address, T value) {
  const size_t global = __cvta_generic_to_global(address);
  if constexpr (std::is_same_v<T, float>)
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(global), "f"(value) : "memory");
  else if constexpr (std::is_same_v<T, double>)
    asm volatile("red.global.add.f64 [%0], %1;" ::"l"(global), "d"(value) : "memory");
  else if constexpr (sizeof(T) == 4)
    asm volatile("red.global.add.u32 [%0], %1;" ::"l"(global), "r"(value) : "memory");
  else
    asm volatile("red.global.add.u64 [%0], %1;" ::"l"(global), "l"(value) : "memory");
}

template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    scatter_add_kernel(const __grid_constant__ ScatterAdd job, FastDivmod columns, int rows_per_step,
                       Faults faults) {
  const int row = columns.div(threadIdx.x), byte = (threadIdx.x - row * columns.divisor()) * sizeof(T);
  const int64_t first = int64_t(blockIdx.x) * rows_per_step * kRowsPerThread + row;
  pdl_wait();
  if (row >= rows_per_step) return;

  T values[kRowsPerThread];
  for (int i = 0; i < kRowsPerThread; ++i)
    if (const int64_t entry = first + i * rows_per_step; entry < job.locator.entries)
      values[i] = load<T>(job.values[entry].at(byte));
  int64_t cells[kRowsPerThread];
  job.locator.find(first, rows_per_step, cells, faults);
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (cells[i] >= 0) add_atomically(job.x[cells[i]].at(byte), values[i]);
  }
}

}  // namespace

void run(const ScatterAdd& job, const Context& context) {
  job.visit([&](auto type) {
    using T = typename decltype(type)::type;
    const int64_t columns = job.row_bytes / sizeof(T);
    if (columns < 1 || columns > kThreads) return context.check_launch(cudaErrorInvalidValue);
    const int rows_per_step = kThreads / columns;
    launch(scatter_add_kernel<T>, {ceil_div(job.locator.entries, rows_per_step * kRowsPerThread), kThreads},
           context, job, FastDivmod(columns), rows_per_step, context.faults);
  });
}

}  // namespace mmops::cuda
