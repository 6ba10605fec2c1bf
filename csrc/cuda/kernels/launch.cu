#include "cuda/kernels/launch.cuh"

namespace mmops::cuda {
namespace {

__global__ void probe() {}

}  // namespace

bool kernels_await_stream() {
  thread_local int probed_device = -1;
  thread_local bool awaits = false;
  int device = 0;
  cudaGetDevice(&device);
  if (device != probed_device) {
    cudaFuncAttributes attributes{};
    awaits = cudaFuncGetAttributes(&attributes, probe) == cudaSuccess && attributes.ptxVersion >= 90;
    probed_device = device;
  }
  return awaits;
}

}  // namespace mmops::cuda
