#include "cuda/runtime/probes.h"

namespace mmops::cuda {

// A global starts out zero without a memset, which could not run if the first call came during a capture.
__device__ MailboxClaim mailbox_claim;

cudaError_t find_mailbox_claim(MailboxClaim** claim) {
  return cudaGetSymbolAddress(reinterpret_cast<void**>(claim), mailbox_claim);
}

__global__ void probe_kernel() {}

cudaError_t find_compiled_architecture(int* architecture) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe_kernel);
  *architecture = attributes.ptxVersion;
  return error;
}

}  // namespace mmops::cuda
