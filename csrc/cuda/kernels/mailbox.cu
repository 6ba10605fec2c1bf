#include "cuda/kernels/engines.h"

namespace mmops::cuda {

// A global starts out zero without a memset, which could not run if the first call came during a capture.
__device__ MailboxClaim mailbox_claim;

cudaError_t find_mailbox_claim(MailboxClaim** claim) {
  return cudaGetSymbolAddress(reinterpret_cast<void**>(claim), mailbox_claim);
}

}  // namespace mmops::cuda
