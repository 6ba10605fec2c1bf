// segment_softmax: its checks, its job and its derivatives. See Note [Nonlinear derivatives].
#include "ops/core/precompiled.h"

#include "common/map/plan_steps.h"
#include "common/reduce/segment_softmax.h"
#include "ops/layers/operands.h"
#include "ops/modality/ops.h"
#include "ops/segments/ops.h"

namespace mmops {
namespace {

const Call<Tensor(In x, In offsets)> forward_op{"segment_softmax"};
// The Jacobian is symmetric, so this also gives the tangent.
const Call<Tensor(In grad, In softmax, In offsets)> backward_op{"_segment_softmax_backward"};

// `grad` is undefined in the forward.
Tensor shape(In grad, In x, In offsets) {
  const Op op("segment_softmax", {"x", x});
  op.check_real({"x", x});
  op.check_dim({"x", x}, 1);
  check_offsets(op, offsets);
  if (grad.defined()) op.check_same_rows({"grad", grad}, {"x", x}, 0, 0);
  return op.empty(x.sym_sizes(), x.scalar_type());
}

Tensor kernel(In grad, In x, In offsets) {
  const Tensor out = shape(grad, x, offsets);
  const Op op("segment_softmax", {"x", x});
  const Backend backend = op.open();
  const Offsets segments{{}, offsets.size(0) - 1, x.size(0), op.indices(offsets), {}};
  if (segments.segments == 0 || out.numel() == 0) {
    backend.for_each(CheckOffsets{segments}, segments.segments);
    return out.zero_();
  }
  backend.run(SegmentSoftmax{segments, dtype_of(x), row_bytes(x), op.rows(out), op.rows(x),
                             grad.defined() ? op.rows(grad) : Rows{}});
  return out;
}

template <auto body>
Tensor without_grad(In x, In offsets) {
  return body({}, x, offsets);
}

Tensors from_result(const Backward& b) {
  const auto [softmax, offsets] = b.tensors<2>();
  return {backward_op(b.grad(), softmax, offsets)};
}

Tensors from_input(const Backward& b) {
  const auto [x, offsets] = b.tensors<2>();
  return {backward_op(b.grad(), forward_op(x, offsets), offsets)};
}

Tensor forward_autograd(In x, In offsets) {
  const Tensor out = below_autograd(forward_op, x, offsets);
  if (has_tangent(x)) {  // The result would be saved before it has its tangent.
    if (History history{"MmopsDualSegmentSoftmaxBackward", x})
      history.record(out, {{x, offsets}}, from_input);
    set_tangent(out, backward_op(tangent(x).to(out.scalar_type()), out, offsets));
  } else if (History history{"MmopsSegmentSoftmaxBackward", x}) {
    history.record(out, {{out, offsets}}, from_result);
  }
  return out;
}

Tensor backward_autograd(In grad, In softmax, In offsets) {
  if (!is_differentiated({grad, softmax})) return below_autograd(backward_op, grad, softmax, offsets);
  const Tensor ids = ops::segment_ids(offsets, softmax.sym_size(0));
  const Tensor terms = widened(ops::masked_zero_rows(grad, ids.lt(0))).mul(softmax);
  const Tensor dots = ops::gather_rows(ops::segment_reduce(terms, offsets, {}, {}, "sum"), ids);
  return terms.sub(dots.mul(softmax)).to(softmax.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<without_grad<shape>, without_grad<kernel>, forward_autograd>(
      library, "segment_softmax(Tensor x, Tensor offsets) -> Tensor");
  define<shape, kernel, backward_autograd>(
      library, "_segment_softmax_backward(Tensor grad, Tensor softmax, Tensor offsets) -> Tensor");
}

}  // namespace mmops
