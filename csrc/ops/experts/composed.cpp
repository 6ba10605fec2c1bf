// See Note [What the experts keep]. The router's weights go on wherever rows are moved, which costs nothing.
#include "ops/core/precompiled.h"

#include "ops/core/autograd.h"
#include "ops/experts/layer.h"
#include "ops/experts/products.h"
#include "ops/layers/ops.h"
#include "ops/routing/ops.h"
#include "ops/segments/ops.h"

namespace mmops::composed {
namespace {

// ATen refuses a bound past the dtype's range. No finite value meets one.
double representable(double limit, at::ScalarType dtype) {
  const double most = dtype == at::kHalf       ? double(std::numeric_limits<at::Half>::max())
                      : dtype == at::kBFloat16 ? double(std::numeric_limits<at::BFloat16>::max())
                      : dtype == at::kFloat    ? std::numeric_limits<float>::max()
                                               : INFINITY;
  return limit > most ? INFINITY : limit;
}

}  // namespace

Tensor first_product(const Experts& e) {
  return ops::grouped_product(ops::dispatch(e.x, e.slot, e.source), e.gate_up.mT(), e.offsets);
}

Tensor finish(const Experts& e, Tensor first, In base, const Extras& extras) {
  const auto biased = [&](In rows, In bias) {
    if (!bias.defined()) return rows;
    return rows.add(ops::gather_rows(bias, ops::segment_ids(e.offsets, e.slot.sym_numel())));
  };
  Tensor gate = biased(std::exchange(first, {}), extras.gate_up_bias), up;
  if (extras.limit) {
    const double limit = representable(*extras.limit, gate.scalar_type());
    const SymInt inner = e.down.sym_size(2);
    up = gate.narrow_symint(1, inner, inner).clamp(-limit, limit);
    gate = gate.narrow_symint(1, 0, inner).clamp_max(limit);
  }
  gate = ops::gated_activation(gate, std::exchange(up, {}), e.activation);
  const Tensor offsets = ops::checked_offsets(e.slot, e.source, e.offsets);
  const Tensor rows =
      biased(ops::grouped_product(std::exchange(gate, {}), e.down.mT(), offsets), extras.down_bias);
  return ops::combine(rows, e.slot, e.source, e.weights, base);
}

ExpertGradients backward(const Experts& e, In first, In grad, WantedGradients wanted) {
  const auto [wants_x, wants_weights, wants_gate_up, wants_down] = wanted;
  const auto packed = [&](In tokens, In weights) {
    return ops::scaled_dispatch(tokens, e.slot, e.source, weights, e.slot.sym_numel());
  };
  ExpertGradients grads;
  Tensor gated;
  if (wants_weights || wants_down) gated = ops::gated_activation(first, {}, e.activation);
  if (wants_down) grads[3] = grouped_outer(packed(grad, e.weights), gated, e.offsets, is_transposed(e.down));
  if (!wants_x && !wants_weights && !wants_gate_up) return grads;

  const Shrunk shrunk(e, grad);
  const auto restored = [&](In by_key) {
    if (!shrunk.divisors.defined()) return by_key;
    return by_key.mul(by_key.dim() == 2 ? shrunk.divisors.unsqueeze(1) : shrunk.divisors);
  };
  Tensor gated_grad = ops::grouped_product(ops::dispatch(shrunk.grad, e.slot, e.source), e.down, e.offsets);
  if (wants_weights) {
    const Tensor slots = e.slot.flatten(), dots = ops::row_dots(gated, slots, gated_grad, slots);
    grads[1] = as_gradient_of(e.weights, restored(dots.view_symint(e.slot.sym_sizes())));
  }
  if (!wants_x && !wants_gate_up) return grads;

  gated.reset();
  Tensor weights = e.weights;  // undefined once they are on
  if (shrunk.divisors.defined()) {
    const Tensor by_row = ops::gather_rows(restored(std::exchange(weights, {})).flatten(), e.source);
    gated_grad = gated_grad.mul(by_row.unsqueeze(1)).to(grad.scalar_type());
  }
  const Tensor first_grad =
      std::get<0>(ops::gated_activation_backward(std::exchange(gated_grad, {}), first, {}, e.activation));
  if (wants_x)
    grads[0] =
        ops::combine(ops::grouped_product(first_grad, e.gate_up, e.offsets), e.slot, e.source, weights, {});
  if (wants_gate_up)
    grads[2] = grouped_outer(first_grad, packed(e.x, weights), e.offsets, is_transposed(e.gate_up));
  return grads;
}

}  // namespace mmops::composed
