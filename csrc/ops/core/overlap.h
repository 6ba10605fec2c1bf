// Finding out whether tensors share memory, for the in-place ops. PyTorch can tell only for dense ones.
#pragma once

#include "ops/core/op.h"

namespace mmops {

// False for any slice, permutation or view of a dense tensor. `as_strided` can make a layout that is taken to
// overlap though it does not.
bool may_overlap_itself(const Tensor& tensor);

// Exact, unless the strides are so unlike that the search is given up.
bool may_overlap(const Tensor& a, const Tensor& b);

// `input`, or a copy of it if a write to `target` may change it.
Tensor apart_from(const Tensor& target, const Tensor& input);

}  // namespace mmops
