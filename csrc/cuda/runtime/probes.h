// What the runtime can only learn from device code.
#pragma once

#include <cuda_runtime_api.h>

#include "common/base/faults.h"

namespace mmops::cuda {

// The current device's half of the fault mailbox. See Note [Fault mailbox].
cudaError_t find_mailbox_claim(MailboxClaim** claim);

// The architecture that the current device's kernels were compiled for, such as 90. It may be older than the
// device: PTX for sm_80 also runs on sm_90.
cudaError_t find_compiled_architecture(int* architecture);

}  // namespace mmops::cuda
