// What ops need of PyTorch's CUDA side, without its headers.
#pragma once

#include <ATen/core/TensorBase.h>

namespace mmops::cuda {

// These go straight to the allocator, which saves a tenth of a small call.
at::TensorBase empty(at::IntArrayRef shape, at::ScalarType dtype, c10::Device device);
at::TensorBase empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype,
                             c10::Device device);

bool is_capturing();

}  // namespace mmops::cuda
