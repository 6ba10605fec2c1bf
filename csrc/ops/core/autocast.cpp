// The only file that includes autocast_mode.h, which brings all of ATen with it.
#include "ops/core/precompiled.h"

#include "ops/core/autocast.h"

#include <ATen/autocast_mode.h>

namespace mmops {

bool is_autocast(In tensor) {
  if (!tensor.defined() || !(tensor.is_cpu() || tensor.is_cuda())) return false;
  const c10::DeviceType device = tensor.device().type();
  return at::autocast::is_autocast_enabled(device) && at::autocast::is_eligible(tensor, device);
}

Tensor autocast(In tensor) {
  if (!is_autocast(tensor)) return tensor;
  const c10::DeviceType device = tensor.device().type();
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

Tensor autocast_weights(In weights, In rows) {
  const bool is_cast =
      is_autocast(weights) && is_autocast(rows) && weights.scalar_type() != rows.scalar_type();
  return is_cast ? weights.to(at::kFloat) : weights;
}

}  // namespace mmops
