// `ForEach` in CUDA: a thread to a step.
#pragma once

#include "common/map/for_each.h"
#include "cuda/primitives/launch.cuh"

namespace mmops::cuda {
namespace for_each {

constexpr int kThreads = 256;

template <class Step>
__global__ void __launch_bounds__(kThreads, kNoSpills)
    kernel(const __grid_constant__ Step step, int64_t count, Faults faults) {
  pdl_wait();
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < count) step(i, faults);
}

}  // namespace for_each

template <class Step>
void run(const ForEach<Step>& job, const Context& context) {
  using for_each::kThreads;
  launch(for_each::kernel<Step>, {ceil_div(job.count, kThreads), kThreads}, context, job.step, job.count,
         context.faults);
}

}  // namespace mmops::cuda
