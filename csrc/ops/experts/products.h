// Matrix products by group. Group g has the rows offsets[g]:offsets[g + 1]. Each product is bilinear, and the
// two are each other's derivatives.
#pragma once

#include "ops/core/registry.h"

namespace mmops::ops {

// [N, K] and [G, K, M] to [N, M]. The rows past the last group are zero.
inline const Call<Tensor(In rows, In matrices, In offsets)> grouped_product{"_grouped_product"};
// [N, K] and [N, M] to [G, K, M]: for each group, the sum of the outer products of its rows.
inline const Call<Tensor(In a, In b, In offsets)> grouped_outer{"_grouped_outer"};
// A copy of a plan's offsets. It is a fault unless `slot` and `source` agree on the rows of every group. A
// compiler would drop a check that has no result.
inline const Call<Tensor(In slot, In source, In offsets)> checked_offsets{"_checked_offsets"};

}  // namespace mmops::ops

namespace mmops {

// Whether [G, K, M] is stored as [G, M, K]. Its gradient then should be too, or autograd copies that.
inline bool is_transposed(In matrices) { return matrices.sym_stride(1) < matrices.sym_stride(2); }

inline Tensor grouped_outer(In a, In b, In offsets, bool is_transposed) {
  return is_transposed ? ops::grouped_outer(b, a, offsets).mT() : ops::grouped_outer(a, b, offsets);
}

}  // namespace mmops
