#include "cuda/runtime/probes.h"

namespace mmops::cuda {

// A global starts out zero without a memset, which could not run if the first call came during a capture.
__device__ MailboxClaim mailbox_claim;

cudaError_t find_mailbox_claim(MailboxClaim** claim) {
  return cudaGetSymbolAddress(reinterpret_cast<void**>(claim), mailbox_claim);
}

// No attribute of a kernel tells sm_90a from sm_90, so this one says it by its launch bound.
constexpr int kWgmmaThreads = 128;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__launch_bounds__(kWgmmaThreads)
#endif
    __global__ void probe_kernel() {
}

cudaError_t find_compiled_target(Target* target) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe_kernel);
  *target = {attributes.ptxVersion, attributes.maxThreadsPerBlock == kWgmmaThreads};
  return error;
}

}  // namespace mmops::cuda
