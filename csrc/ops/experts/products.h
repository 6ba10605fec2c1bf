// Matrix products by group. Group g has the rows ends[g - 1]:ends[g], and `ends` comes from `group_ends`.
// Each product is bilinear, and the two are each other's derivatives.
#pragma once

#include "ops/core/registry.h"

namespace mmops::ops {

inline const Call<Tensor(In offsets, SymInt rows)> group_ends{"_group_ends"};
// [N, K] and [G, K, M] to [N, M]. The rows past the last group are zero.
inline const Call<Tensor(In rows, In matrices, In ends)> grouped_product{"_grouped_product"};
// [N, K] and [N, M] to [G, K, M]: for each group, the sum of the outer products of its rows.
inline const Call<Tensor(In a, In b, In ends)> grouped_outer{"_grouped_outer"};

}  // namespace mmops::ops
