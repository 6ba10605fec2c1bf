// Attention by torch's FlashAttention-2.
#include "ops/core/precompiled.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>

#include "ops/attention/pass.h"

namespace mmops::attention {

Results Pass::by_flash(const Operands& operands, In q_starts, In k_starts, Band band,
                       int64_t max_length) const {
  const auto& [q, k, v, grad, out, lse] = operands;
  // Given a length of 1 and grouped heads, it ignores the offsets of the queries.
  const int64_t longest = std::max<int64_t>(max_length, 2);
  const int64_t left = band.left < longest ? band.left : -1, right = band.right < longest ? band.right : -1;
  if (!operands.is_backward()) {
    const auto results =
        at::_flash_attention_forward(q, k, v, q_starts, k_starts, longest, longest, /*dropout_p=*/0,
                                     band.is_causal(), /*return_debug_mask=*/false, scale, left, right);
    return {std::get<0>(results).contiguous(), {}, {}, std::get<1>(results).t()};
  }
  const Tensor no_dropout = op.empty({2}, at::kUInt64);
  const auto [of_q, of_k, of_v] = at::_flash_attention_backward(
      grad, q, k, v, out, lse.t().contiguous(), q_starts, k_starts, longest, longest,
      /*dropout_p=*/0, band.is_causal(), no_dropout, no_dropout, scale, left, right);
  return {of_q.contiguous(), of_k.contiguous(), of_v.contiguous()};
}

}  // namespace mmops::attention
