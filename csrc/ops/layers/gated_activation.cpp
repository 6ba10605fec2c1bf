// gated_activation: its checks, its kernels' jobs and its derivatives. See Note [Nonlinear derivatives].
#include "ops/core/precompiled.h"

#include <ATen/ops/cat.h>

#include "common/layers/gated_activation.h"
#include "ops/layers/operands.h"
#include "ops/layers/ops.h"

namespace mmops {

Activation parse_activation(const Op& op, std::string_view name) {
  const auto* found = std::find(std::begin(kActivationNames), std::end(kActivationNames), name);
  TORCH_CHECK(found != std::end(kActivationNames), op, "expected activation to be one of ",
              c10::ArrayRef(kActivationNames), ", but it is '", name, "'");
  return Activation(found - kActivationNames);
}

c10::SymDimVector check_gate(const Op& op, In gate, OptionalIn up, std::string_view activation) {
  parse_activation(op, activation);
  op.check_real({"gate", gate});
  op.check_dim({"gate", gate}, 1);
  c10::SymDimVector shape(gate.sym_sizes());
  if (given(up)) {
    op.check_device({"up", *up});
    op.check_same_dtype({"up", *up}, {"gate", gate});
    op.check_shape({"up", *up}, shape, "that of gate");
  } else {
    TORCH_SYM_CHECK((shape.back() % 2).sym_eq(0), op,
                    "expected gate to have an even last dimension, since it also holds up, but it has shape ",
                    gate.sym_sizes());
    shape.back() = shape.back() / 2;
  }
  return shape;
}

namespace {

using Gradients = std::tuple<Tensor, Tensor>;

Activation parse(In gate, std::string_view name) {
  return parse_activation({"gated_activation", {"gate", gate}}, name);
}

// With `are_halves`, a tensor that holds both gate and up is listed twice, and the second is its upper half.
template <class Job, int kCount = Job::kOutputs + Job::kInputs>
Job gate_job(const Op& op, const std::array<const Tensor*, kCount>& tensors, int64_t columns, bool are_halves,
             std::string_view activation) {
  Job job{{row_space<kCount>(op, tensors), dtype_of(*tensors[0]), parse_activation(op, activation)}};
  job.space.columns = columns;
  for (int i = 1; are_halves && i < kCount; ++i)
    if (tensors[i] == tensors[i - 1]) job.space.first.of[i] += columns * job.space.column_strides[i];
  job.space.join_rows();
  return job;
}

Tensor forward_shape(In gate, OptionalIn up, std::string_view activation) {
  const Op op("gated_activation", {"gate", gate});
  return op.empty(check_gate(op, gate, up, activation), gate.scalar_type());
}

Tensor forward(In gate, OptionalIn up, std::string_view activation) {
  const Op op("gated_activation", {"gate", gate});
  const Tensor out = op.empty(check_gate(op, gate, up, activation), gate.scalar_type());
  const Backend backend = op.open();
  if (out.numel() > 0)
    backend.run(gate_job<GateForward>(op, {&out, &gate, given(up) ? &*up : &gate}, out.size(-1), !given(up),
                                      activation));
  return out;
}

Gradients backward_shape(In grad, In gate, OptionalIn up, std::string_view activation) {
  const Op op("gated_activation", {"gate", gate});
  op.check_device({"grad", grad});
  op.check_same_dtype({"grad", grad}, {"gate", gate});
  op.check_shape({"grad", grad}, check_gate(op, gate, up, activation), "that of the result");
  return {op.empty(gate.sym_sizes(), gate.scalar_type()),
          given(up) ? op.empty(gate.sym_sizes(), gate.scalar_type()) : op.empty({0}, gate.scalar_type())};
}

Gradients backward(In grad, In gate, OptionalIn up, std::string_view activation) {
  const auto [gate_grad, up_grad] = backward_shape(grad, gate, up, activation);
  const Op op("gated_activation", {"gate", gate});
  const Backend backend = op.open();
  if (grad.numel() > 0)
    backend.run(gate_job<GateBackward>(
        op, {&gate_grad, given(up) ? &up_grad : &gate_grad, &gate, given(up) ? &*up : &gate, &grad},
        grad.size(-1), !given(up), activation));
  return {gate_grad, up_grad};
}

std::tuple<Tensor, Tensor, Tensor> both_shape(In grad, In gate, OptionalIn up, std::string_view activation) {
  return std::tuple_cat(backward_shape(grad, gate, up, activation),
                        std::tuple(forward_shape(gate, up, activation)));
}

std::tuple<Tensor, Tensor, Tensor> both(In grad, In gate, OptionalIn up, std::string_view activation) {
  const auto [gate_grad, up_grad, out] = both_shape(grad, gate, up, activation);
  const Op op("gated_activation", {"gate", gate});
  const Backend backend = op.open();
  if (grad.numel() > 0)
    backend.run(gate_job<GateAndBackward>(
        op, {&gate_grad, given(up) ? &up_grad : &gate_grad, &out, &gate, given(up) ? &*up : &gate, &grad},
        grad.size(-1), !given(up), activation));
  return {gate_grad, up_grad, out};
}

// `up`, and the activation of `gate` with its derivative, composed of ATen's ops.
struct Composed {
  Tensor up, value, slope;

  Composed(In gate, OptionalIn separate_up, Activation kind) {
    const SymInt half = gate.sym_size(-1) / 2;
    const Tensor x = widened(given(separate_up) ? gate : gate.narrow_symint(-1, 0, half));
    up = widened(given(separate_up) ? *separate_up : gate.narrow_symint(-1, half, half));
    if (kind == Activation::kGelu) {
      const Tensor below = x.mul(kSqrtHalf).erf().add(1).mul(0.5);
      value = x.mul(below);
      slope = below.add(x.mul(x.square().mul(-0.5).exp()), kNormalDensityAtZero);
      return;
    }
    const double a = kind == Activation::kGeluTanh    ? kGeluTanhA
                     : kind == Activation::kQuickGelu ? kQuickGeluScale
                                                      : 1;
    const Tensor cubic = kind == Activation::kGeluTanh ? x.square().mul(kGeluTanhB) : x.new_zeros({});
    const Tensor sigmoid = x.mul(cubic.add(a)).sigmoid(), sigmoid_slope = sigmoid.mul(sigmoid.neg().add(1));
    value = kind == Activation::kSigmoid ? sigmoid : x.mul(sigmoid);
    slope = kind == Activation::kSigmoid ? sigmoid_slope
                                         : sigmoid.add(x.mul(cubic.mul(3).add(a)).mul(sigmoid_slope));
  }
};

Tensor forward_autograd(In gate, OptionalIn up, std::string_view activation) {
  if (has_tangent({gate, value_of(up)})) {
    check_gate(Op("gated_activation", {"gate", gate}), gate, up, activation);
    const Composed composed(gate, up, parse(gate, activation));
    return composed.value.mul(composed.up).to(gate.scalar_type());
  }
  const Tensor out = below_autograd(ops::gated_activation, gate, up, activation);
  if (History history{"MmopsGatedActivationBackward", {gate, value_of(up)}})
    history.record(out, {{gate, value_of(up)}, {int64_t(parse(gate, activation))}},
                   [](const Backward& b) -> Tensors {
                     const auto [gate, up] = b.tensors<2>();
                     const auto [gate_grad, up_grad] =
                         ops::gated_activation_backward(b.grad(), gate, up, kActivationNames[b.integer(0)]);
                     return {gate_grad, up.defined() ? up_grad : Tensor()};
                   });
  return out;
}

Gradients backward_autograd(In grad, In gate, OptionalIn up, std::string_view activation) {
  if (!is_differentiated({grad, gate, value_of(up)}))
    return below_autograd(ops::gated_activation_backward, grad, gate, up, activation);
  const Composed composed(gate, up, parse(gate, activation));
  const Tensor gate_grad = composed.slope.mul(composed.up).mul(grad).to(gate.scalar_type()),
               up_grad = composed.value.mul(grad).to(gate.scalar_type());
  if (given(up)) return {gate_grad, up_grad};
  return {at::cat({gate_grad, up_grad}, -1), gate.new_empty({0})};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<forward_shape, forward, forward_autograd>(
      library, "gated_activation(Tensor gate, Tensor? up=None, str activation=\"silu\") -> Tensor");
  define<backward_shape, backward, backward_autograd>(
      library,
      "_gated_activation_backward(Tensor grad, Tensor gate, Tensor? up, str activation) -> (Tensor, Tensor)");
  define_discrete<both_shape, both>(
      library,
      "_gate_and_backward(Tensor grad, Tensor gate, Tensor? up, str activation) -> (Tensor, Tensor, Tensor)");
}

}  // namespace mmops
