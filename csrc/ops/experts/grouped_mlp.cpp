// grouped_mlp: a composite over a private op that also returns the first product. See Note [What the experts
// keep] and Note [Nonlinear derivatives].
#include "ops/core/precompiled.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/pow.h>

#include "ops/core/autocast.h"
#include "ops/core/autograd.h"
#include "ops/experts/layer.h"
#include "ops/experts/products.h"
#include "ops/layers/ops.h"
#include "ops/routing/ops.h"
#include "ops/segments/ops.h"

namespace mmops {

Shrunk::Shrunk(const Experts& experts, In whole) : grad(whole) {
  if (whole.scalar_type() != at::kHalf || !experts.weights.defined()) return;
  // Rows of this norm overflow only with a column of weights whose norm passes 4,000.
  constexpr double kNorm = 16, kMostDivisor = 1 << 15;
  const Tensor norms = at::linalg_vector_norm(whole.detach(), 2, 1, /*keepdim=*/false, at::kFloat);
  divisors = at::pow(2, norms.nan_to_num().div(kNorm).clamp(1, kMostDivisor).log2().ceil());
  grad = whole.div(divisors.to(at::kHalf).unsqueeze(1));
}

Tensor empty_gradient(const Op& op, In matrices) {
  if (!is_transposed(matrices)) return op.empty(matrices.sym_sizes(), matrices.scalar_type());
  return op.empty({matrices.sym_size(0), matrices.sym_size(2), matrices.sym_size(1)}, matrices.scalar_type())
      .mT();
}

namespace {

// Forward: the result, and the first product or nothing. Backward: four gradients, empty where not wanted.
using Two = std::tuple<Tensor, Tensor>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

const Call<Two(In x, In slot, In source, In offsets, OptionalIn weights, In gate_up, In down,
               std::string_view activation, OptionalIn base, bool keep)>
    forward_op{"_experts"};
const Call<Four(In x, In slot, In source, In offsets, OptionalIn weights, In gate_up, In down,
                std::string_view activation, In first, In grad, WantedGradients wanted)>
    backward_op{"_experts_backward"};

// `like_x` may be undefined.
Op checked(const Experts& experts, Arg like_x) {
  const auto& [x, slot, source, offsets, weights, gate_up, down, activation] = experts;
  const Op op("grouped_mlp", {"x", x});
  parse_activation(op, activation);
  op.check_real({"x", x});
  op.check_dim({"x", x}, 2, 2);
  check_plan(op, slot, source);
  check_tokens(op, {"x", x}, slot);
  const SymInt groups = check_offsets(op, offsets);
  if (weights.defined()) op.check_weights({"weights", weights}, {"x", x}, slot.sym_sizes(), "that of slot");
  for (const Arg matrices : {Arg{"gate_up", gate_up}, {"down", down}}) {
    op.check_device(matrices);
    op.check_same_dtype(matrices, {"x", x});
    op.check_dim(matrices, 3, 3);
  }
  const SymInt hidden = x.sym_size(1), inner = down.sym_size(2);
  op.check_shape({"down", down}, {groups, hidden, inner}, "[G, H, I], for the plan's G and the H of x");
  op.check_shape({"gate_up", gate_up}, {groups, 2 * inner, hidden}, "[G, 2 * I, H], to go with down");
  if (like_x->defined()) {
    op.check_device(like_x);
    op.check_same_dtype(like_x, {"x", x});
    op.check_shape(like_x, x.sym_sizes(), "that of x");
  }
  return op;
}

Tensor empty_first(const Op& op, const Experts& e, bool keep) {
  return op.empty({keep ? e.slot.sym_numel() : 0, e.gate_up.sym_size(1)}, e.x.scalar_type());
}

Two forward_shape(In x, In slot, In source, In offsets, OptionalIn weights, In gate_up, In down,
                  std::string_view activation, OptionalIn base, bool keep) {
  const Experts experts{x, slot, source, offsets, value_of(weights), gate_up, down, activation};
  const Op op = checked(experts, {"base", value_of(base)});
  return {op.empty(x.sym_sizes(), x.scalar_type()), empty_first(op, experts, keep)};
}

Two forward(In x, In slot, In source, In offsets, OptionalIn weights, In gate_up, In down,
            std::string_view activation, OptionalIn base, bool keep) {
  const Experts experts{x, slot, source, offsets, value_of(weights), gate_up, down, activation};
  const Op op = checked(experts, {"base", value_of(base)});
  const Backend backend = op.open();
  if (fused::serves(op, backend, experts)) {
    const Tensor first = empty_first(op, experts, keep);
    return {fused::forward(op, backend, experts, first, value_of(base)), first};
  }
  Tensor first = composed::first_product(experts), kept = keep ? first : empty_first(op, experts, false);
  return {composed::finish(experts, std::move(first), value_of(base)), kept};
}

Four as_results(const ExpertGradients& grads, In x) {
  const auto or_empty = [&](In grad) { return grad.defined() ? grad : x.new_empty({0}); };
  return {or_empty(grads[0]), or_empty(grads[1]), or_empty(grads[2]), or_empty(grads[3])};
}

Op checked(const Experts& e, In first, In grad, WantedGradients wanted) {
  const Op op = checked(e, {"grad", grad});
  op.check_device({"first", first});
  op.check_same_dtype({"first", first}, {"x", e.x});
  op.check_shape({"first", first}, {e.slot.sym_numel(), e.gate_up.sym_size(1)}, "that of the first product");
  TORCH_CHECK(grad.defined() && (e.weights.defined() || !wanted[1]), op, "a gradient is wanted of None");
  return op;
}

Four backward_shape(In x, In slot, In source, In offsets, OptionalIn weights, In gate_up, In down,
                    std::string_view activation, In first, In grad, WantedGradients wanted) {
  const Op op =
      checked({x, slot, source, offsets, value_of(weights), gate_up, down, activation}, first, grad, wanted);
  return as_results(
      {wanted[0] ? op.empty(x.sym_sizes(), x.scalar_type()) : Tensor(),
       wanted[1] ? op.empty(slot.sym_sizes(), weights->scalar_type()) : Tensor(),
       wanted[2] ? empty_gradient(op, gate_up) : Tensor(), wanted[3] ? empty_gradient(op, down) : Tensor()},
      x);
}

Four backward(In x, In slot, In source, In offsets, OptionalIn weights, In gate_up, In down,
              std::string_view activation, In first, In grad, WantedGradients wanted) {
  const Experts experts{x, slot, source, offsets, value_of(weights), gate_up, down, activation};
  const Op op = checked(experts, first, grad, wanted);
  const Backend backend = op.open();
  // The gradient of `down` alone needs no product with it.
  if ((wanted[0] || wanted[1] || wanted[2]) && fused::serves(op, backend, experts))
    return as_results(fused::backward(op, backend, experts, first, grad, wanted), x);
  return as_results(composed::backward(experts, first, grad, wanted), x);
}

Tensors differentiate(const Backward& b) {
  const auto [x, slot, source, offsets, weights, gate_up, down, kept] = b.tensors<8>();
  const Experts experts{x, slot, source, offsets, weights, gate_up, down, kActivationNames[b.integer(0)]};
  const WantedGradients wanted{b.needs[0], b.needs[1], b.needs[2], b.needs[3]};
  ExpertGradients grads;
  if (!kept.defined() ||
      is_differentiated({b.grad(), x, weights, gate_up, down}))  // what is kept has no history
    grads = composed::backward(experts, composed::first_product(experts), b.grad(), wanted);
  else
    std::tie(grads[0], grads[1], grads[2], grads[3]) = backward_op(
        x, slot, source, offsets, weights, gate_up, down, experts.activation, kept, b.grad(), wanted);
  Tensors results{grads[0], grads[1], grads[2], grads[3], b.grad()};
  for (size_t i = 0; i < results.size(); ++i)
    if (!b.needs[i]) results[i].reset();
  return results;
}

Two forward_autograd(In x, In slot, In source, In offsets, OptionalIn weights, In gate_up, In down,
                     std::string_view activation, OptionalIn base, bool keep) {
  const Tensor inputs[]{x, value_of(weights), gate_up, down, value_of(base)};
  if (has_tangent(inputs)) {
    const Experts experts{x, slot, source, offsets, value_of(weights), gate_up, down, activation};
    checked(experts, {"base", value_of(base)});
    const Tensor first = composed::first_product(experts);
    return {composed::finish(experts, first, value_of(base)), first.detach()};
  }
  const auto [out, first] =
      below_autograd(forward_op, x, slot, source, offsets, weights, gate_up, down, activation, base, keep);
  if (History history{"MmopsGroupedMlpBackward", inputs})
    history.record(out,
                   {{x, slot, source, offsets, value_of(weights), gate_up, down, keep ? first : Tensor()},
                    {int64_t(parse_activation({"grouped_mlp", {"x", x}}, activation))}},
                   differentiate);
  return {out, first};
}

Tensor grouped_mlp(In x, In slot, In source, In offsets, OptionalIn optional_weights, In gate_up, In down,
                   std::string_view activation, OptionalIn optional_base, OptionalIn gate_up_bias,
                   OptionalIn down_bias, std::optional<double> limit) {
  const Tensor weights = value_of(optional_weights), base = value_of(optional_base);
  if (!given(gate_up_bias) && !given(down_bias) && !limit)
    return std::get<0>(forward_op(x, slot, source, offsets, weights, gate_up, down, activation, base,
                                  is_differentiated({x, weights, gate_up, down})));

  const Experts experts{x, slot, source, offsets, weights, gate_up, down, activation};
  const Op op = checked(experts, {"base", base});
  const composed::Extras extras{value_of(gate_up_bias), value_of(down_bias), limit};
  const auto check_bias = [&](Arg bias, In matrices) {
    if (!bias->defined()) return;
    op.check_device(bias);
    op.check_same_dtype(bias, {"x", x});
    op.check_shape(bias, matrices.sym_sizes().slice(0, 2), "an entry for each row of its matrices");
  };
  check_bias({"gate_up_bias", extras.gate_up_bias}, gate_up);
  check_bias({"down_bias", extras.down_bias}, down);
  TORCH_CHECK(!limit || *limit > 0, op, "expected limit to be positive, but it is ", *limit);
  return composed::finish(experts, composed::first_product(experts), base, extras);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_composite<grouped_mlp>(
      library,
      "grouped_mlp(Tensor x, Tensor slot, Tensor source, Tensor offsets, Tensor? weights, Tensor gate_up, "
      "Tensor down, str activation=\"silu\", Tensor? base=None, Tensor? gate_up_bias=None, "
      "Tensor? down_bias=None, float? limit=None) -> Tensor");
  follow_autocast(library, "grouped_mlp");
  define<forward_shape, forward, forward_autograd>(
      library,
      "_experts(Tensor x, Tensor slot, Tensor source, Tensor offsets, Tensor? weights, Tensor gate_up, "
      "Tensor down, str activation, Tensor? base, bool keep) -> (Tensor out, Tensor first)");
  define_discrete<backward_shape, backward>(library,
                                            "_experts_backward(Tensor x, Tensor slot, Tensor source, Tensor "
                                            "offsets, Tensor? weights, Tensor gate_up, "
                                            "Tensor down, str activation, Tensor first, Tensor grad, bool[4] "
                                            "wanted) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace mmops
