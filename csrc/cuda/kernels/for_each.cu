#include "cuda/kernels/engines.h"
#include "cuda/kernels/launch.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 256;

template <class Body>
__global__ void __launch_bounds__(kThreads)
    for_each_kernel(const __grid_constant__ Body body, int64_t count, Faults faults) {
  await_stream();
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < count) body(i, faults);
}

}  // namespace

cudaError_t for_each(const Step& step, int64_t count, const Context& context) {
  return std::visit(
      [&](const auto& body) {
        return launch(for_each_kernel<std::decay_t<decltype(body)>>, {ceil_div(count, kThreads), kThreads},
                      context.stream, body, count, context.faults);
      },
      step);
}

}  // namespace mmops::cuda
