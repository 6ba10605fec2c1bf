// The ops that route by a plan, as the dispatcher offers them.
#pragma once

#include "ops/core/registry.h"

namespace mmops::ops {

inline const Call<std::tuple<Tensor, Tensor, Tensor>(In keys, SymInt num_groups,
                                                     std::optional<SymInt> capacity)>
    route_plan{"route_plan"};
inline const Call<Tensor(In x, In slot, In source)> dispatch{"dispatch"};
inline const Call<Tensor(In rows, In slot, In source, OptionalIn weights, OptionalIn base)> combine{
    "combine"};
inline const Call<std::vector<Tensor>(In x, In slot, In source, In offsets, SymIntArrayRef sizes)> split_rows{
    "split_rows"};
inline const Call<Tensor(at::TensorList parts, In slot, In source, In offsets)> join_rows{"join_rows"};

// `combine` is bilinear, and these are its two adjoints. All three are derivatives of one another.
inline const Call<Tensor(In x, In slot, In source, OptionalIn weights, SymInt size)> scaled_dispatch{
    "_scaled_dispatch"};
inline const Call<Tensor(In x, In rows, In slot, In source)> choice_dots{"_choice_dots"};

}  // namespace mmops::ops

namespace mmops {

inline int64_t choices_of(In slot) { return slot.dim() == 2 ? slot.size(1) : 1; }

void check_plan(const Op& op, In slot, In source, int64_t most_dims = 2);
// That `tokens` has a row for each token of the plan.
void check_tokens(const Op& op, Arg tokens, In slot);

}  // namespace mmops
