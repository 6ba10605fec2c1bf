// Autocast, for the ops that follow it.
#pragma once

#include <ATen/autocast_mode.h>

#include "ops/core/registry.h"

namespace mmops {

// Whether autocast is on for the device of `tensor`, and would cast it: it leaves float64 alone.
inline bool is_autocast(In tensor) {
  if (!tensor.defined() || !(tensor.is_cpu() || tensor.is_cuda())) return false;
  const c10::DeviceType device = tensor.device().type();
  return at::autocast::is_autocast_enabled(device) && at::autocast::is_eligible(tensor, device);
}

// As autocast does for `F.linear`.
inline Tensor autocast(In tensor) {
  if (!is_autocast(tensor)) return tensor;
  const c10::DeviceType device = tensor.device().type();
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

// Weights for `rows`. They lose no precision: if their dtype differs it becomes float32.
inline Tensor autocast_weights(In weights, In rows) {
  const bool is_cast =
      is_autocast(weights) && is_autocast(rows) && weights.scalar_type() != rows.scalar_type();
  return is_cast ? weights.to(at::kFloat) : weights;
}

}  // namespace mmops
