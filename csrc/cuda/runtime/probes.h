// What the runtime can only learn from device code.
#pragma once

#include <cuda_runtime_api.h>

#include "common/base/faults.h"

namespace mmops::cuda {

// The current device's half of the fault mailbox. See Note [Fault mailbox].
cudaError_t find_mailbox_claim(MailboxClaim** claim);

// What the current device's kernels were compiled for. See `DeviceInfo`.
struct Target {
  int architecture;
  bool has_wgmma;
};
cudaError_t find_compiled_target(Target* target);

}  // namespace mmops::cuda
