// One way to launch every kernel.
//
// Note [Dependent launch]
// From sm_90 on, a kernel may be scheduled while the one before it drains, which hides most of the gap
// between the short kernels that make up an op. Stream order is kept by `await_stream()`, which must
// therefore come before a kernel's first access to global memory. For the same reason no pointer is
// `__restrict__`: the compiler may hoist a non-coherent load above the wait.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace mmops::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

__device__ __forceinline__ void await_stream() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
}

// Whether `await_stream()` is compiled into what the current device runs. That depends on the build as well
// as on the device: PTX for sm_80 also runs on sm_90.
bool kernels_await_stream();

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

template <class... Params, class... Args>
cudaError_t launch(void (*kernel)(Params...), Grid grid, cudaStream_t stream, const Args&... args) {
  if (grid.blocks == 0) return cudaSuccess;
  if (grid.blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads),    grid.shared_bytes, stream,
                                  &dependent,        kernels_await_stream()};
  return cudaLaunchKernelEx(&config, kernel, args...);
}

}  // namespace mmops::cuda
