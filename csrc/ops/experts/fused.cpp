// See Note [What the experts keep]. Packed rows are written and then combined: adding them to their tokens
// with atomics would not be reproducible.
#include "ops/core/precompiled.h"

#include "common/experts/combine_rows.h"
#include "ops/experts/gemms.h"
#include "ops/experts/layer.h"
#include "ops/layers/ops.h"
#include "ops/routing/ops.h"

namespace mmops::fused {
namespace {

Gemms gemms_of(const Backend& backend, const Experts& e) {
  return {backend, e.offsets, e.slot.numel(), e.source, choices_of(e.slot)};
}

char* data_or_null(In tensor) { return tensor.defined() && tensor.numel() > 0 ? data_of(tensor) : nullptr; }

// Each token's sum of its rows, each by its group's matrix. Another product has made the rows.
Tensor project_and_combine(const Op& op, const Backend& backend, const Gemms& gemms, const Experts& e,
                           In rows, In matrices, In weights, In base) {
  const int64_t tokens = e.slot.size(0), width = matrices.size(2);
  const Tensor projected = op.empty({rows.size(0), width}, rows.scalar_type()),
               out = op.empty({tokens, width}, rows.scalar_type());
  const Tensor aligned_base = base.defined() ? Gemms::packed(base.contiguous()).tensor : base;
  gemms.product(Gemms::packed(rows), matrices, StoreProduct{data_of(projected)}, /*is_second=*/true);
  backend.run_on_gpu(CombineRows{{op.indices(e.slot), op.indices(e.source)},
                                 op.weights(weights),
                                 gemms.offsets().const_data_ptr<int32_t>() + matrices.size(0),
                                 data_of(projected),
                                 data_or_null(aligned_base),
                                 data_of(out),
                                 int(tokens),
                                 int(choices_of(e.slot)),
                                 int(row_bytes(out) / kVecBytes),
                                 dtype_of(out)});
  return out;
}

}  // namespace

bool serves(const Op& op, const Backend& backend, const Experts& e) {
  return Gemms::serve(backend, e.x.scalar_type(), e.slot.numel(), e.down.size(0), e.down.size(1),
                      e.down.size(2)) &&
         choices_of(e.slot) <= CombineRows::kMostChoices && has_epilogue(parse_activation(op, e.activation));
}

Tensor forward(const Op& op, const Backend& backend, const Experts& e, In first, In base) {
  const Gemms gemms = gemms_of(backend, e);
  const Tensor gated = op.empty({e.slot.numel(), e.down.size(2)}, e.x.scalar_type());
  gemms.product(Gemms::gathered(e.x), e.gate_up.mT(),
                GateProduct{parse_activation(op, e.activation), data_of(gated), data_or_null(first)});
  if (first.numel() > 0) zero_unused_rows(backend, first, gemms.offsets());
  return project_and_combine(op, backend, gemms, e, gated, e.down.mT(), e.weights, base);
}

ExpertGradients backward(const Op& op, const Backend& backend, const Experts& e, In first, In grad,
                         WantedGradients wanted) {
  const auto [wants_x, wants_weights, wants_gate_up, wants_down] = wanted;
  const Gemms gemms = gemms_of(backend, e);
  const int64_t rows = e.slot.numel(), inner = e.down.size(2);
  const Shrunk shrunk(e, grad);
  const Gemms::Rows grad_rows = Gemms::gathered(grad), kept = Gemms::packed(first.contiguous());
  const Tensor weights = e.weights.defined() ? e.weights.to(at::kFloat).contiguous() : Tensor();

  Tensor first_grad, gated, dots;
  if (wants_x || wants_gate_up) first_grad = op.empty({rows, 2 * inner}, grad.scalar_type());
  if (wants_down) gated = op.empty({rows, inner}, grad.scalar_type());
  if (wants_weights)
    dots = op.empty({rows, ceil_div(inner, GateProductBackward::kDotColumns)}, at::kFloat).zero_();
  gemms.product(
      shrunk.divisors.defined() ? Gemms::gathered(shrunk.grad) : grad_rows, e.down,
      GateProductBackward{parse_activation(op, e.activation), data_of(kept.tensor),
                          reinterpret_cast<float*>(data_or_null(weights)),
                          reinterpret_cast<float*>(data_or_null(shrunk.divisors)), data_or_null(first_grad),
                          data_or_null(gated), reinterpret_cast<float*>(data_or_null(dots))});

  ExpertGradients grads;
  if (wants_weights) grads[1] = dots.sum(1).view(e.slot.sizes()).to(e.weights.scalar_type());
  if (wants_down)
    gemms.outer(grad_rows, Gemms::packed(std::exchange(gated, {})), grads[3] = empty_gradient(op, e.down));
  if (wants_x) grads[0] = project_and_combine(op, backend, gemms, e, first_grad, e.gate_up, {}, {});
  if (wants_gate_up)
    gemms.outer(Gemms::packed(first_grad), Gemms::gathered(e.x), grads[2] = empty_gradient(op, e.gate_up));
  return grads;
}

}  // namespace mmops::fused
