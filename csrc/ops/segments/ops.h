// The segment ops, as the dispatcher offers them.
#pragma once

#include "ops/core/registry.h"

namespace mmops::ops {

// These two may also take parts of a plan, which they check, and which their backward uses.
inline const Call<Tensor(In x, In index, int64_t batch_dims, OptionalIn source, OptionalIn offsets)>
    planned_gather{"gather_rows"};
inline const Call<Tensor(In x, In offsets, OptionalIn index, OptionalIn weights, std::string_view reduce,
                         OptionalIn slot)>
    planned_reduce{"segment_reduce"};

inline Tensor gather_rows(In x, In index) { return planned_gather(x, index, 0, {}, {}); }
inline Tensor segment_reduce(In x, In offsets, OptionalIn index, OptionalIn weights,
                             std::string_view reduce) {
  return planned_reduce(x, offsets, index, weights, reduce, {});
}

inline const Call<Tensor(In base, In x, In counts, In groups)> grouped_scatter_add{"grouped_scatter_add"};
inline const Call<void(In base, In x, In counts, In groups)> grouped_scatter_add_{"grouped_scatter_add_"};

// out[e] = weights[e] * x[index[e]].
inline const Call<Tensor(In x, In index, In weights)> scaled_gather{"_scaled_gather"};
// out[e] = the dot product of a[a_index[e]], or a[e], and b[b_index[e]]; zero for a negative index.
inline const Call<Tensor(In a, OptionalIn a_index, In b, In b_index)> row_dots{"_row_dots"};
// An index into each of some batch entries of `rows` rows, as one into all their rows.
inline const Call<Tensor(In index, int64_t batch_dims, SymInt rows)> flat_rows{"_flat_rows"};
// The segment of each of `entries`, or -1. It does not check the offsets.
inline const Call<Tensor(In offsets, SymInt entries)> segment_ids{"_segment_ids"};
// ids[slot[i]] for each of a plan's keys, flat, and -1 for padding.
inline const Call<Tensor(In ids, In slot)> ids_by_key{"_ids_by_key"};
// The derivatives of max and min: ReduceKind::kTieSum of `values`, or with `share`, kTieShare of them.
inline const Call<Tensor(In values, In offsets, OptionalIn index, In rivals, In own, bool share)> reduce_ties{
    "_reduce_ties"};

}  // namespace mmops::ops

namespace mmops {

// Both return the number of segments.
SymInt check_offsets(const Op& op, In offsets);
SymInt check_segment_reduce(In x, In offsets, OptionalIn index, OptionalIn weights, std::string_view reduce,
                            OptionalIn slot);

// The weights with which a sum of rows of `dtype` is the weighted mean. It is made of differentiable ops.
Tensor mean_weights(In weights, In offsets, at::ScalarType dtype);

struct Grouping {
  Tensor offsets, source;
};

// `route_plan` of keys of any shape, into any number of groups, zero included.
Grouping group_by(In keys, const SymInt& groups);

// The gradient of any gather: `size` rows with out[to[e]] += weights[e] * x[from[e]], reproducibly. A
// negative index drops its entry, and an undefined one stands for e itself. It is made of differentiable ops.
Tensor scatter_sum(In x, In from, In to, const SymInt& size, In weights = {});

}  // namespace mmops
