// One way to launch every kernel.
//
// Note [Dependent launch]
// From sm_90 on, programmatic dependent launch (PDL) is used: a kernel may be scheduled while the one before
// it drains, which hides most of the gap between the short kernels that make up an op. Stream order is kept
// by `pdl_wait()`, which must therefore come before a kernel's first access to global memory. For the same
// reason no pointer is `__restrict__`: the compiler may hoist a non-coherent load above the wait.
// Few kernels read before the wait: see `pdl_wait_then_launch`.
#pragma once

#include <cuda_runtime.h>

#include "common/base/context.h"

namespace mmops::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
}

// The same in the other order, so that once the next kernel starts, all before this one have ended. That
// kernel may then read what they wrote before its own wait.
__device__ __forceinline__ void pdl_wait_then_launch() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// How many blocks of `threads` fit on an SM if each thread takes `registers`, for `__launch_bounds__`.
constexpr int resident_blocks(int threads, int registers, int architecture) {
  const bool is_large = architecture == 80 || architecture == 90 || architecture / 10 == 10;
  const int max_threads = architecture == 75 ? 1024 : is_large ? 2048 : 1536;
  const int max_blocks = is_large ? 32 : architecture < 89 ? 16 : 24;
  return min(min((64 << 10) / (registers * threads), max_threads / threads), max_blocks);
}

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 90;  // the host's pass, in which launch bounds mean nothing
#endif

// For `__launch_bounds__`. Without it, ptxas may spill a few registers to reach the next step of occupancy.
constexpr int kNoSpills = 1;
// The same, except on sm_90, where ptxas's own choice was measured: it sums strided rows 12% faster.
constexpr int kMinBlocks = kArchitecture == 90 ? 0 : kNoSpills;

struct LaunchShape {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster_size = 1;
};

// Before a launch with more than 48 KB.
template <class... Params>
void allow_shared_bytes(void (*kernel)(Params...), int bytes, const Context& context) {
  context.check_launch(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), LaunchShape grid, const Context& context, const Args&... args) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) return context.check_launch(cudaErrorInvalidConfiguration);
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {unsigned(grid.cluster_size), 1, 1};
  const unsigned count = context.device.architecture < 90 ? 0 : grid.cluster_size == 1 ? 1 : 2;
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), grid.shared_bytes,
                                  context.stream,    attributes,         count};
  context.check_launch(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace mmops::cuda
