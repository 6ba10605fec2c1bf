// The dense matrix products inside our ops. They are ATen's, kept clear of a bug in cuBLAS.
//
// Note [Lost terms]
// If a 16-bit product has a long sum and a small result, cuBLAS splits the sum among blocks of threads, in
// steps of 64 terms. From sm_90 on it may then leave out the terms after the last whole step. That needs more
// splits than there are such terms, and a result small enough to be worth splitting. Where both are possible
// we multiply those terms first, and add the whole steps to them: the first sum is short, so rounding it
// costs next to nothing. Every device takes the same steps.
#pragma once

#include "ops/core/registry.h"

namespace mmops {

// The rows of `[..., K]` as a matrix.
Tensor as_matrix(In tensor);

// a @ b + bias, for `[..., K]`, `[K, N]` and `[N]` or undefined. It can be traced and differentiated.
Tensor dense_product(In a, In b, In bias = {});

// sum + a @ b, for a contiguous `sum` of the result's shape that the caller has no more use for. Where
// nothing would see that, it adds in place. It can be traced and differentiated.
Tensor plus_product(Tensor sum, In a, In b);

// The tanh GELU of a @ b + bias, as cuBLAS's epilogue. That has no derivative and no rule for vmap, so this
// returns nothing if a call may need one, or is not of 16 bits on a GPU. It can be traced.
std::optional<Tensor> product_with_gelu(In a, In b, In bias);

// The other two are for kernels, and take matrices.

// out = a @ b + bias.
void multiply_into(Tensor out, In a, In b, In bias = {});
// sum += a @ b, where `sum` may be wider than the other two.
void add_product(Tensor sum, In a, In b);

}  // namespace mmops
