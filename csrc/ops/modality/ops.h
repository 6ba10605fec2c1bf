// The ops that route by a mask or by token type, as the dispatcher offers them.
#pragma once

#include "ops/core/registry.h"

namespace mmops::ops {

inline const Call<Tensor(In base, In mask, In src, bool accumulate)> masked_scatter_rows{
    "masked_scatter_rows"};
inline const Call<void(In base, In mask, In src, bool accumulate)> masked_scatter_rows_{
    "masked_scatter_rows_"};
inline const Call<Tensor(In x, In mask, SymInt size)> masked_select_rows{"masked_select_rows"};
inline const Call<Tensor(In x, In mask)> masked_zero_rows{"masked_zero_rows"};

// The two directions of `text_image_gather_scatter`. Each declares only what it writes.
using TextImageSignature = void(In input, In text, In image, In types, In text_index, In image_index);
inline const Call<TextImageSignature> text_image_scatter{"_text_image_scatter"};
inline const Call<TextImageSignature> text_image_gather{"_text_image_gather"};

}  // namespace mmops::ops

namespace mmops {

// Ranks `mask`, and sets each masked row of `job.out` to the next of `job.rows`, or adds that to `job.base`.
// The other rows are the base's. Unless `expected` is negative, any other true count is a fault.
void scatter_by_mask(const Op& op, const Backend& backend, const Tensor& mask, int64_t expected,
                     bool accumulate, const Reduction& job);

}  // namespace mmops
