// Autocast, for the ops that follow it.
#pragma once

#include "ops/core/registry.h"

namespace mmops {

// Whether autocast is on for the device of `tensor`, and would cast it: it leaves float64 alone.
bool is_autocast(In tensor);

// As autocast does for `F.linear`.
Tensor autocast(In tensor);

// Weights for `rows`. They lose no precision: if their dtype differs it becomes float32.
Tensor autocast_weights(In weights, In rows);

}  // namespace mmops
