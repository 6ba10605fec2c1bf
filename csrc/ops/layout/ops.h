// The strided copies, as the dispatcher offers them.
#pragma once

#include "ops/core/registry.h"

namespace mmops {

bool has_one_dtype(at::TensorList tensors);

// `tensors`, each in the dtype of their stack.
std::vector<Tensor> promoted(at::TensorList tensors);

// A contiguous copy of `x`, which is not empty, within an op's kernel.
Tensor dense_copy(const Op& op, const Backend& backend, In x);

namespace ops {

inline const Call<Tensor(In x, at::IntArrayRef dims)> permute{"permute"};
inline const Call<Tensor(at::TensorList tensors, int64_t dim)> stack{"stack"};
inline const Call<std::vector<Tensor>(In x, int64_t dim)> unstack{"unstack"};

}  // namespace ops
}  // namespace mmops
