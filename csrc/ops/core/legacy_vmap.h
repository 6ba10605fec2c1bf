// The vmap inside `autograd.grad(is_grads_batched=True)` and `jacobian(vectorize=True)`, which is older than
// `torch.vmap` and does not use its rules. PyTorch's own fallback for it takes no lists and no in-place op.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace mmops {

// Calls `op` once for each sample, and stacks the results.
void call_per_sample(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace mmops
