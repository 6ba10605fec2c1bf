// What index_put becomes once its indices are on the device and without Nones, as the dispatcher offers it.
#pragma once

#include "ops/core/registry.h"

namespace mmops::ops {

template <class Result>
using PutSignature = Result(In x, at::TensorList indices, at::IntArrayRef dims, In values, bool accumulate,
                            bool allow_atomics);
inline const Call<PutSignature<Tensor>> put{"_put"};
inline const Call<PutSignature<void>> put_{"_put_"};

// `x[indices]`, summed down to `shape`: the adjoint of accumulating values of that shape.
inline const Call<Tensor(In x, at::TensorList indices, at::IntArrayRef dims, SymIntArrayRef shape)> take{
    "_take"};

}  // namespace mmops::ops
