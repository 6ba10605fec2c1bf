// The arguments of a norm, for the four norms and for the ops that fuse one with something else.
#pragma once

#include "common/layers/norm.h"
#include "ops/layers/operands.h"

namespace mmops {

struct NormKind {
  const char *name, *node;
  bool centres, adds;
};

// A tensor that the call lacks is undefined.
struct NormCall {
  const NormKind& kind;
  Tensor x, residual, weight, bias;
  double eps, offset;
  Tensor shift;  // see `Norm`

  // That of the results.
  at::ScalarType dtype() const {
    return kind.adds ? c10::promoteTypes(x.scalar_type(), residual.scalar_type()) : x.scalar_type();
  }

  Op checked() const {
    const Op op(kind.name, {"x", x});
    op.check_dim({"x", x}, 1);
    op.check_real({"x", x});
    if (kind.adds) {
      op.check_device({"residual", residual});
      op.check_real({"residual", residual});
      op.check_shape({"residual", residual}, x.sym_sizes(), "that of x");
    }
    const Arg widest = dtype() == x.scalar_type() ? Arg{"x", x} : Arg{"residual", residual};
    TORCH_CHECK(widest->scalar_type() == dtype(), op,
                "expected x and residual not to mix float16 with bfloat16");
    const auto [least, most] = Range(widest.tensor);
    TORCH_CHECK(eps == 0 || (least <= eps && eps <= most), op, "expected eps to be 0, or from ", least,
                " to ", most, ", but it is ", eps);
    TORCH_CHECK(std::abs(offset) <= most, op, "expected offset to be within ", most, " of 0, but it is ",
                offset);
    for (const Arg& parameter : {Arg{"weight", weight}, Arg{"bias", bias}, Arg{"shift", shift}}) {
      if (!parameter->defined()) continue;
      check_dtype_beside(op, parameter, widest);
      op.check_shape(parameter, x.sym_size(-1), "the last dimension of x");
    }
    return op;
  }

  NormParameter parameter(In tensor, double offset) const {
    if (!tensor.defined()) return {nullptr, 0, false, offset};
    return {data_of(tensor), tensor.numel() == 1 ? 0 : tensor.stride(0) * tensor.element_size(),
            tensor.scalar_type() != dtype(), offset};
  }

  // The target for a parameter's gradient, which is empty if it is not wanted.
  NormParameterGrad target(In gradient) const {
    return {gradient.numel() > 0 ? data_of(gradient) : nullptr, is_float32_beside(gradient, x)};
  }

  // `rows` has the dtype of the results.
  NormFormula formula(In rows) const {
    return {dtype_of(rows), kind.centres, parameter(weight, weight.defined() ? offset : 1), eps};
  }
};

namespace ops {

inline const Call<Tensor(In x, OptionalIn weight, double eps, double offset)> rms_norm{"rms_norm"};
inline const Call<Tensor(In x, OptionalIn weight, OptionalIn bias, double eps)> layer_norm{"layer_norm"};
// The gradients of x, the weight and the bias. One that is not wanted is empty.
inline const Call<std::tuple<Tensor, Tensor, Tensor>(In grad, In x, OptionalIn weight, OptionalIn bias,
                                                     OptionalIn sum_grad, double eps, double offset,
                                                     bool centres, std::array<bool, 2> wanted)>
    norm_backward{"_norm_backward"};

}  // namespace ops
}  // namespace mmops
