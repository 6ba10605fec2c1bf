// grouped_mlp: a composite of dispatch, two grouped products, the gate and combine.
//
// Note [What the experts keep]
// Autograd would keep the packed tokens, the first product, the activation and the second product. Our own
// backward keeps the first product alone, and gathers and gates again. It carries the gradient unweighted
// through the second product, so that the gradient of a router's weight is a dot product with the activation,
// which is narrow. The weights then go on wherever rows are moved, which costs nothing.
#include "ops/core/precompiled.h"

#include "ops/core/autocast.h"
#include "ops/core/autograd.h"
#include "ops/experts/products.h"
#include "ops/layers/ops.h"
#include "ops/routing/ops.h"
#include "ops/segments/ops.h"

namespace mmops {
namespace {

// What forward and backward share. `weights` may be undefined.
struct Experts {
  Tensor x, weights, gate_up, down, slot, source, ends;
  std::string_view activation;

  Tensor first_product() const {
    return ops::grouped_product(ops::dispatch(x, slot, source), gate_up.mT(), ends);
  }
  Tensor activate(In first) const { return ops::gated_activation(first, {}, activation); }
  Tensor weighted_rows(In tokens) const {
    return ops::scaled_dispatch(tokens, slot, source, weights, slot.sym_numel());
  }
  Tensor finish(In first, In base) const {
    const Tensor rows = ops::grouped_product(activate(first), down.mT(), ends);
    return ops::combine(rows, slot, source, weights, base);
  }
};

Tensors backward(const Backward& b) {
  const auto [x, weights, gate_up, down, slot, source, ends, saved_first] = b.tensors<8>();
  const Experts experts{x, weights, gate_up, down, slot, source, ends, kActivationNames[b.integer(0)]};
  const bool needs_x = b.needs[0], needs_weights = b.needs[1], needs_gate_up = b.needs[2],
             needs_down = b.needs[3];
  // The saved one has no history.
  const Tensor first = is_differentiated({x, gate_up}) ? experts.first_product() : saved_first;

  Tensors grads(5);
  if (b.needs[4]) grads[4] = b.grad();
  Tensor activated, activated_grad;
  if (needs_weights || needs_down) activated = experts.activate(first);
  if (needs_down) grads[3] = ops::grouped_outer(experts.weighted_rows(b.grad()), activated, ends);
  if (needs_x || needs_weights || needs_gate_up)
    activated_grad = ops::grouped_product(ops::dispatch(b.grad(), slot, source), down, ends);
  if (needs_weights) {
    const Tensor slots = slot.flatten(), dots = ops::row_dots(activated, slots, activated_grad, slots);
    grads[1] = as_gradient_of(weights, dots.view_symint(slot.sym_sizes()));
  }
  if (!needs_x && !needs_gate_up) return grads;

  activated.reset();
  const Tensor first_grad = std::get<0>(
      ops::gated_activation_backward(std::exchange(activated_grad, {}), first, {}, experts.activation));
  if (needs_x)
    grads[0] = ops::combine(ops::grouped_product(first_grad, gate_up, ends), slot, source, weights, {});
  if (needs_gate_up) grads[2] = ops::grouped_outer(first_grad, experts.weighted_rows(x), ends);
  return grads;
}

void check(const Op& op, const Experts& experts, In offsets, In base) {
  const auto& [x, weights, gate_up, down, slot, source, ends, activation] = experts;
  op.check_real({"x", x});
  op.check_dim({"x", x}, 2, 2);
  check_plan(op, slot, source);
  check_tokens(op, {"x", x}, slot);
  op.check_indices({"offsets", offsets});
  op.check_dim({"offsets", offsets}, 1, 1);
  if (weights.defined()) op.check_weights({"weights", weights}, {"x", x}, slot.sym_sizes(), "that of slot");
  for (const Arg matrices : {Arg{"gate_up", gate_up}, {"down", down}}) {
    op.check_same_dtype(matrices, {"x", x});
    op.check_dim(matrices, 3, 3);
  }
  const SymInt groups = offsets.sym_size(0) - 1, hidden = x.sym_size(1), inner = down.sym_size(2);
  op.check_shape({"down", down}, {groups, hidden, inner}, "[G, H, I], for the plan's G and the H of x");
  op.check_shape({"gate_up", gate_up}, {groups, 2 * inner, hidden}, "[G, 2 * I, H], to go with down");
  if (base.defined()) {
    op.check_same_dtype({"base", base}, {"x", x});
    op.check_shape({"base", base}, x.sym_sizes(), "that of x");
  }
}

Tensor grouped_mlp(In given_x, In slot, In source, In offsets, OptionalIn given_weights, In gate_up, In down,
                   std::string_view activation, OptionalIn given_base) {
  const Op op("grouped_mlp", {"x", given_x});
  const Activation kind = parse_activation(op, activation);
  const auto cast = [&](Arg arg) {
    op.check_device(arg);
    return autocast(arg.tensor);
  };
  const Tensor x = cast({"x", given_x}), base = given(given_base) ? cast({"base", *given_base}) : Tensor();
  Experts experts{x,
                  autocast_weights(value_of(given_weights), x),
                  cast({"gate_up", gate_up}),
                  cast({"down", down}),
                  slot,
                  source,
                  {},
                  activation};
  check(op, experts, offsets, base);
  experts.ends = ops::group_ends(offsets, slot.sym_numel());

  const Tensors inputs{x, experts.weights, experts.gate_up, experts.down, base};
  History history{"MmopsGroupedMlpBackward", inputs};
  if (!history || has_tangent(inputs)) return experts.finish(experts.first_product(), base);
  Tensor first, out;
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    first = experts.first_product();
    out = experts.finish(first, base);
  }
  history.record(out,
                 {{x, experts.weights, experts.gate_up, experts.down, slot, source, experts.ends, first},
                  {int64_t(kind)}},
                 backward);
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_composite<grouped_mlp>(
      library,
      "grouped_mlp(Tensor x, Tensor slot, Tensor source, Tensor offsets, Tensor? weights, Tensor gate_up, "
      "Tensor down, str activation=\"silu\", Tensor? base=None) -> Tensor");
}

}  // namespace mmops
