// What the private ops of a step of `generate` share.
#pragma once

#include "ops/core/autograd.h"

namespace mmops::decoding {

inline const Call<Tensor(In x, OptionalIn weight, double eps, double offset)> rms_norm_op{"rms_norm"};

// Whether a kernel can take `tensor` as a bare pointer: it is contiguous and aligned, with this shape and
// dtype, on the device of `model`.
inline bool is_plain(In tensor, In model, at::IntArrayRef shape, std::optional<at::ScalarType> dtype = {}) {
  return tensor.device() == model.device() && tensor.scalar_type() == dtype.value_or(model.scalar_type()) &&
         tensor.sizes() == shape && tensor.is_contiguous() &&
         access_width(uintptr_t(data_of(tensor))) >= std::min<int64_t>(kVecBytes, tensor.nbytes());
}

inline const char* data_or_null(OptionalIn tensor) { return given(tensor) ? data_of(*tensor) : nullptr; }

}  // namespace mmops::decoding
