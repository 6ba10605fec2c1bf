// Attention by torch's FlashAttention-2.
#include "ops/core/precompiled.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/cat.h>

#include "ops/attention/pass.h"

namespace mmops::attention {
namespace {

// Runs a backward on half of the heads at a time. If they all share one head of keys, its gradients add up.
Results by_halves(const Operands& operands, c10::function_ref<Results(const Operands&)> run) {
  const int64_t heads = operands.q.size(1), kv_heads = operands.k.size(1);
  const auto half = [&](int64_t from, int64_t to, int64_t parts) {
    const auto share = [&](In tensor) {
      const int64_t each = tensor.size(1) / parts;
      return each == 0 ? tensor : tensor.slice(1, from * each, to * each).contiguous();
    };
    return run(operands.map(share, share));
  };
  const int64_t parts = kv_heads > 1 ? kv_heads : heads;
  const Results first = half(0, parts / 2, parts), second = half(parts / 2, parts, parts);
  const auto of_keys = [&](In a, In b) { return kv_heads > 1 ? at::cat({a, b}, 1) : a.add(b); };
  return {at::cat({first.of_q, second.of_q}, 1), of_keys(first.of_k, second.of_k),
          of_keys(first.of_v, second.of_v)};
}

}  // namespace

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
  if (!fits_flash_backward(q.size(0), q_starts.numel() - 1, q.size(1), q.size(2))) {
    TORCH_CHECK(q.size(1) > 1, op,
                "expected fewer tokens: with 128 more for each sequence, one head of them must ",
                "have fewer than 2^31 elements in backward, but there are ", q.size(0));
    return by_halves(
        operands, [&](const Operands& half) { return by_flash(half, q_starts, k_starts, band, max_length); });
  }
  const Tensor no_dropout = op.empty({2}, at::kUInt64);
  const auto [of_q, of_k, of_v] = at::_flash_attention_backward(
      grad, q, k, v, out, lse.t().contiguous(), q_starts, k_starts, longest, longest,
      /*dropout_p=*/0, band.is_causal(), no_dropout, no_dropout, scale, left, right);
  return {of_q.contiguous(), of_k.contiguous(), of_v.contiguous()};
}

}  // namespace mmops::attention
