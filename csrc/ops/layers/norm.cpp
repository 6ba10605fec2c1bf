// The four norms: their checks, their kernels' jobs and their derivatives. See Note [Nonlinear derivatives].
#include "ops/core/precompiled.h"

#include "ops/layers/norm_call.h"

namespace mmops {
namespace {

// The normed rows, and the sum if there is a residual.
using Results = std::tuple<Tensor, Tensor>;
// Of x, the weight and the bias. One that is not wanted is empty.
using Gradients = std::tuple<Tensor, Tensor, Tensor>;
using Wanted = std::array<bool, 2>;

constexpr NormKind kRmsNorm{"rms_norm", "MmopsRmsNormBackward", false, false},
    kAddRmsNorm{"add_rms_norm", "MmopsAddRmsNormBackward", false, true},
    kLayerNorm{"layer_norm", "MmopsLayerNormBackward", true, false},
    kAddLayerNorm{"add_layer_norm", "MmopsAddLayerNormBackward", true, true};

Results allocate(const Op& op, const NormCall& call) {
  const auto rows = [&] { return op.empty(call.x.sym_sizes(), call.dtype()); };
  return {rows(), call.kind.adds ? rows() : Tensor()};
}

Results forward_shape(const NormCall& call) { return allocate(call.checked(), call); }

Results forward(const NormCall& call) {
  const Op op = call.checked();
  const auto [out, sum] = allocate(op, call);
  const Backend backend = op.open();
  if (out.numel() == 0) return {out, sum};
  const auto promoted = [&](In rows) {
    return rows.defined() && rows.scalar_type() != out.scalar_type() ? rows.to(out.scalar_type()) : rows;
  };
  const Tensor x = promoted(call.x), residual = promoted(call.residual);
  backend.run(Norm{call.formula(out), row_space<4>(op, {&out, &x, &residual, &sum}),
                   call.parameter(call.bias, 0), call.parameter(call.shift, 0)});
  return {out, sum};
}

// The call that a backward belongs to. After a residual, its x is the sum.
NormCall call_of(In x, OptionalIn weight, OptionalIn bias, double eps, double offset, bool centres) {
  return {centres ? kLayerNorm : kRmsNorm, x, {}, value_of(weight), value_of(bias), eps, offset};
}

Gradients backward_shape(In grad, In x, OptionalIn weight, OptionalIn bias, OptionalIn sum_grad, double eps,
                         double offset, bool centres, Wanted wanted) {
  const Op op = call_of(x, weight, bias, eps, offset, centres).checked();
  op.check_same_rows({"grad", grad}, {"x", x}, 0, 0);
  if (given(sum_grad)) op.check_same_rows({"sum_grad", *sum_grad}, {"x", x}, 0, 0);
  TORCH_CHECK(given(weight) || !wanted[0], op, "expected a weight, since its gradient is wanted");
  TORCH_CHECK((given(bias) && centres) || !wanted[1], op, "expected a bias, since its gradient is wanted");
  const auto gradient = [&](OptionalIn parameter, bool is_wanted) {
    return is_wanted ? op.empty(x.sym_size(-1), parameter->scalar_type()) : op.empty({0}, x.scalar_type());
  };
  return {op.empty(x.sym_sizes(), x.scalar_type()), gradient(weight, wanted[0]), gradient(bias, wanted[1])};
}

Gradients backward(In grad, In x, OptionalIn weight, OptionalIn bias, OptionalIn sum_grad, double eps,
                   double offset, bool centres, Wanted wanted) {
  const auto [x_grad, weight_grad, bias_grad] =
      backward_shape(grad, x, weight, bias, sum_grad, eps, offset, centres, wanted);
  const NormCall call = call_of(x, weight, bias, eps, offset, centres);
  const Op op(call.kind.name, {"x", x});
  const Backend backend = op.open();
  if (x.numel() == 0) return {x_grad, weight_grad.zero_(), bias_grad.zero_()};
  const Tensor added = value_of(sum_grad);
  backend.run(NormBackward{call.formula(x),
                           row_space<4>(op, {&x_grad, &x, &grad, &added}),
                           {call.target(weight_grad), call.target(bias_grad)}});
  return {x_grad, weight_grad, bias_grad};
}

// The formula in ATen's ops, on the rows `x`.
struct Composed {
  const NormCall& call;
  Tensor r, normal;

  Composed(const NormCall& call, In x) : call(call) {
    const Tensor rows = centred(widened(x));
    r = mean(rows.square()).add(call.eps).rsqrt();
    normal = rows.mul(r);
  }

  static Tensor mean(In rows) { return rows.mean(-1, /*keepdim=*/true); }
  Tensor centred(In rows) const { return call.kind.centres ? rows.sub(mean(rows)) : rows; }
  Tensor scaled(In rows) const {
    return call.weight.defined() ? rows.mul(widened(call.weight).add(call.offset)) : rows;
  }

  Tensor out() const { return call.bias.defined() ? scaled(normal).add(call.bias) : scaled(normal); }
  Tensor x_grad(In grad) const {
    const Tensor h = centred(scaled(grad));
    return h.sub(normal.mul(mean(h.mul(normal)))).mul(r);
  }
};

// Of x, the residual, the weight and the bias.
Tensors gradients_of(const Backward& b) {
  const Tensor sum_grad = b.grads.size() > 1 ? b.grads[1] : Tensor();
  const auto needed = [&](int input, In gradient) { return b.needs[input] ? gradient : Tensor(); };
  if (!b.grad().defined()) return {needed(0, sum_grad), needed(1, sum_grad), {}, {}};
  const auto [rows, weight, bias] = b.tensors<3>();
  const auto [x_grad, weight_grad, bias_grad] =
      ops::norm_backward(b.grad(), rows, weight, bias, sum_grad, b.saved.scalars[0], b.saved.scalars[1],
                         b.integer(0), {b.needs[2], b.needs[3]});
  return {needed(0, x_grad), needed(1, x_grad), needed(2, weight_grad), needed(3, bias_grad)};
}

// `compute` runs the call's op below autograd.
Results forward_autograd(const NormCall& call, c10::function_ref<Results()> compute) {
  const auto& [kind, x, residual, weight, bias, eps, offset, shift] = call;
  if (has_tangent({x, residual, weight, bias})) {
    call.checked();
    const Tensor sum = kind.adds ? x.add(residual) : x;
    return {Composed(call, sum).out().to(sum.scalar_type()), kind.adds ? sum : Tensor()};
  }
  const auto [out, sum] = compute();
  if (History history{kind.node, {x, residual, weight, bias}}) {
    const Tensor outputs[] = {out, sum};
    history.record({outputs, size_t(1 + kind.adds)},
                   {{kind.adds ? sum : x, weight, bias}, {kind.centres}, {eps, offset}}, gradients_of);
  }
  return {out, sum};
}

Gradients backward_autograd(In grad, In x, OptionalIn weight, OptionalIn bias, OptionalIn sum_grad,
                            double eps, double offset, bool centres, Wanted wanted) {
  if (!is_differentiated({grad, x, value_of(weight), value_of(sum_grad)}))
    return below_autograd(ops::norm_backward, grad, x, weight, bias, sum_grad, eps, offset, centres, wanted);
  const NormCall call = call_of(x, weight, bias, eps, offset, centres);
  const Composed composed(call, x);
  const Tensor wide = widened(grad), own = composed.x_grad(wide);
  const auto summed = [](In terms, In parameter) {
    return terms.sum_to_size_symint(parameter.sym_sizes()).to(parameter.scalar_type(), false, /*copy=*/true);
  };
  return {(given(sum_grad) ? own.add(*sum_grad) : own).to(x.scalar_type()),
          wanted[0] ? summed(composed.normal.mul(wide), *weight) : x.new_empty({0}),
          wanted[1] ? summed(wide, *bias) : x.new_empty({0})};
}

// A layer's input goes both to its first norm and to its residual sum. This returns the norm, and an alias of
// x for that sum, whose gradient the norm's backward then adds in passing.
Results norm_and_input(In x, OptionalIn weight, OptionalIn bias, double eps, double offset, bool centres) {
  const auto compute = [&] {
    return centres ? ops::layer_norm(x, weight, bias, eps) : ops::rms_norm(x, weight, eps, offset);
  };
  const Tensors inputs{x, {}, value_of(weight), value_of(bias)};
  History history{"MmopsNormAndInputBackward", inputs};
  if (!history || has_tangent(inputs)) return {compute(), x.alias()};
  const Tensor input = x.detach(), out = without_history(compute);
  history.record({out, input}, {{x, inputs[2], inputs[3]}, {centres}, {eps, offset}}, gradients_of);
  return {out, input};
}

// `add_layer_norm`, whose sum also gets the bias of a later layer, so that the layer's product can add into
// it.
Results add_layer_norm_and_shift(In x, In residual, OptionalIn weight, OptionalIn bias, double eps,
                                 In shift) {
  return forward({kAddLayerNorm, x, residual, value_of(weight), value_of(bias), eps, 0, shift});
}

// Stored programs name this op.
Results rms_norm_backward(In grad, In x, OptionalIn weight, double eps, double offset, bool wants_weight) {
  const Gradients grads =
      ops::norm_backward(grad, x, weight, {}, {}, eps, offset, false, {wants_weight, false});
  return {std::get<0>(grads), std::get<1>(grads)};
}

// Each op's arguments, as a call.

NormCall rms_norm(In x, OptionalIn weight, double eps, double offset) {
  return {kRmsNorm, x, {}, value_of(weight), {}, eps, offset};
}
NormCall add_rms_norm(In x, In residual, OptionalIn weight, double eps, double offset) {
  return {kAddRmsNorm, x, residual, value_of(weight), {}, eps, offset};
}
NormCall layer_norm(In x, OptionalIn weight, OptionalIn bias, double eps) {
  return {kLayerNorm, x, {}, value_of(weight), value_of(bias), eps, 0};
}
NormCall add_layer_norm(In x, In residual, OptionalIn weight, OptionalIn bias, double eps) {
  return {kAddLayerNorm, x, residual, value_of(weight), value_of(bias), eps, 0};
}

// The three kernels of the op whose arguments `as_call` takes.
template <const NormKind& kKind, auto as_call>
struct NormOp;

template <const NormKind& kKind, class... Args, NormCall (*as_call)(Args...)>
struct NormOp<kKind, as_call> {
  using Result = std::conditional_t<kKind.adds, Results, Tensor>;

  static Result returned(Results results) {
    if constexpr (kKind.adds)
      return results;
    else
      return std::get<0>(std::move(results));
  }

  static Result shape(Args... args) { return returned(forward_shape(as_call(args...))); }
  static Result kernel(Args... args) { return returned(forward(as_call(args...))); }
  static Result autograd(Args... args) {
    static const Call<Result(Args...)> op{kKind.name};
    return returned(forward_autograd(as_call(args...), [&]() -> Results {
      if constexpr (kKind.adds)
        return below_autograd(op, args...);
      else
        return {below_autograd(op, args...), {}};
    }));
  }

  static void add_to(torch::Library& library, const char* schema) {
    define<shape, kernel, autograd>(library, schema);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  NormOp<kRmsNorm, rms_norm>::add_to(
      library, "rms_norm(Tensor x, Tensor? weight=None, float eps=1e-06, float offset=0.0) -> Tensor");
  NormOp<kAddRmsNorm, add_rms_norm>::add_to(
      library,
      "add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-06, float offset=0.0) "
      "-> (Tensor normed, Tensor sum)");
  NormOp<kLayerNorm, layer_norm>::add_to(
      library, "layer_norm(Tensor x, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor");
  NormOp<kAddLayerNorm, add_layer_norm>::add_to(
      library,
      "add_layer_norm(Tensor x, Tensor residual, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) "
      "-> (Tensor normed, Tensor sum)");
  define<backward_shape, backward, backward_autograd>(
      library,
      "_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor? sum_grad, float eps, "
      "float offset, bool centres, bool[2] wanted) -> (Tensor, Tensor, Tensor)");
  define_composite<norm_and_input>(library,
                                   "_norm_and_input(Tensor(a) x, Tensor? weight, Tensor? bias, float eps, "
                                   "float offset, bool centres) -> (Tensor, Tensor(a))");
  define_for_inference<add_layer_norm_and_shift>(
      library,
      "_add_layer_norm_and_shift(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, float eps, "
      "Tensor shift) -> (Tensor, Tensor)");
  define_composite<rms_norm_backward>(
      library,
      "_rms_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps, float offset, bool wants_weight) "
      "-> (Tensor, Tensor)");
}

}  // namespace mmops
