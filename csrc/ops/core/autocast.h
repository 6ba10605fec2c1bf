// Autocast, for the ops that follow it.
#pragma once

#include "ops/core/registry.h"

namespace mmops {

// Whether autocast is on for the device of `tensor`, and would cast it: it leaves float64 alone.
bool is_autocast(In tensor);

// Weights for `rows`. They lose no precision: if their dtype differs it becomes float32.
Tensor autocast_weights(In weights, In rows);

// Makes a composite cast its floats as `F.linear` does, but for a router's `weights`. The casts get a kernel
// of their own, since tracers record those that come before it, and expand it with autocast off.
void follow_autocast(torch::Library& library, const char* name);

}  // namespace mmops
