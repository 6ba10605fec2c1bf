// rms_norm: its checks, its kernels' jobs and its derivatives. See Note [Nonlinear derivatives].
#include "ops/core/precompiled.h"

#include "common/layers/rms_norm.h"
#include "ops/layers/operands.h"

namespace mmops {
namespace {

// The gradients of x and of the weight. The second is empty if it is not wanted.
using Gradients = std::tuple<Tensor, Tensor>;

const Call<Tensor(In x, OptionalIn weight, double eps, double offset)> forward_op{"rms_norm"};
const Call<Gradients(In grad, In x, OptionalIn weight, double eps, double offset, bool wants_weight)>
    backward_op{"_rms_norm_backward"};

Op checked(In x, In weight, double eps, double offset) {
  const Op op("rms_norm", {"x", x});
  op.check_dim({"x", x}, 1);
  op.check_real({"x", x});
  const auto [least, most] = Range(x);
  TORCH_CHECK(eps == 0 || (least <= eps && eps <= most), op, "expected eps to be 0, or from ", least, " to ",
              most, ", but it is ", eps);
  TORCH_CHECK(std::abs(offset) <= most, op, "expected offset to be within ", most, " of 0, but it is ",
              offset);
  if (weight.defined()) {
    check_dtype_beside(op, {"weight", weight}, {"x", x});
    op.check_shape({"weight", weight}, x.sym_size(-1), "the last dimension of x");
  }
  return op;
}

NormFactors factors_of(In x, In weight, double offset) {
  if (!weight.defined()) return {};
  return {data_of(weight), weight.numel() == 1 ? 0 : weight.stride(0) * weight.element_size(),
          is_float32_beside(weight, x), offset};
}

Tensor forward_shape(In x, OptionalIn weight, double eps, double offset) {
  return checked(x, value_of(weight), eps, offset).empty(x.sym_sizes(), x.scalar_type());
}

Tensor forward(In x, OptionalIn weight, double eps, double offset) {
  const Tensor out = forward_shape(x, weight, eps, offset);
  const Op op("rms_norm", {"x", x});
  const Backend backend = op.open();
  if (out.numel() > 0)
    backend.run(
        RmsNorm{row_space<2>(op, {&out, &x}), dtype_of(x), factors_of(x, value_of(weight), offset), eps});
  return out;
}

Gradients backward_shape(In grad, In x, OptionalIn weight, double eps, double offset, bool wants_weight) {
  const Op op = checked(x, value_of(weight), eps, offset);
  op.check_same_rows({"grad", grad}, {"x", x}, 0, 0);
  TORCH_CHECK(given(weight) || !wants_weight, op, "expected a weight, since its gradient is wanted");
  return {op.empty(x.sym_sizes(), x.scalar_type()),
          wants_weight ? op.empty(x.sym_size(-1), weight->scalar_type()) : op.empty({0}, x.scalar_type())};
}

Gradients backward(In grad, In x, OptionalIn weight, double eps, double offset, bool wants_weight) {
  const auto [x_grad, weight_grad] = backward_shape(grad, x, weight, eps, offset, wants_weight);
  const Op op("rms_norm", {"x", x});
  const Backend backend = op.open();
  if (x.numel() == 0) return {x_grad, weight_grad.zero_()};
  backend.run(RmsNormBackward{row_space<3>(op, {&x_grad, &x, &grad}), dtype_of(x),
                              factors_of(x, value_of(weight), offset), eps,
                              wants_weight ? data_of(weight_grad) : nullptr});
  return {x_grad, weight_grad};
}

Tensor inverse_rms(In x, double eps) { return x.square().mean(-1, /*keepdim=*/true).add(eps).rsqrt(); }

Tensor scaled(In rows, In weight, double offset) {
  return weight.defined() ? rows.mul(widened(weight).add(offset)) : rows;
}

Tensor forward_autograd(In x, OptionalIn optional_weight, double eps, double offset) {
  const Tensor weight = value_of(optional_weight);
  if (has_tangent({x, weight})) {
    checked(x, weight, eps, offset);
    const Tensor wide = widened(x);
    return scaled(wide.mul(inverse_rms(wide, eps)), weight, offset).to(x.scalar_type());
  }
  const Tensor out = below_autograd(forward_op, x, optional_weight, eps, offset);
  if (History history{"MmopsRmsNormBackward", {x, weight}})
    history.record(out, {{x, weight}, {}, {eps, offset}}, [](const Backward& b) -> Tensors {
      const auto [x, weight] = b.tensors<2>();
      const auto [x_grad, weight_grad] =
          backward_op(b.grad(), x, weight, b.saved.scalars[0], b.saved.scalars[1], b.needs[1]);
      return {x_grad, b.needs[1] ? weight_grad : Tensor()};
    });
  return out;
}

Gradients backward_autograd(In grad, In x, OptionalIn optional_weight, double eps, double offset,
                            bool wants_weight) {
  const Tensor weight = value_of(optional_weight);
  if (!is_differentiated({grad, x, weight}))
    return below_autograd(backward_op, grad, x, optional_weight, eps, offset, wants_weight);
  const Tensor r = inverse_rms(widened(x), eps), normal = widened(x).mul(r),
               scaled_grad = scaled(widened(grad), weight, offset);
  return {scaled_grad.sub(normal.mul(scaled_grad.mul(normal).mean(-1, /*keepdim=*/true)))
              .mul(r)
              .to(x.scalar_type()),
          wants_weight ? normal.mul(grad).sum_to_size_symint(weight.sym_sizes()).to(weight.scalar_type())
                       : x.new_empty({0})};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<forward_shape, forward, forward_autograd>(
      library, "rms_norm(Tensor x, Tensor? weight=None, float eps=1e-06, float offset=0.0) -> Tensor");
  define<backward_shape, backward, backward_autograd>(
      library,
      "_rms_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps, float offset, bool wants_weight) "
      "-> (Tensor, Tensor)");
}

}  // namespace mmops
