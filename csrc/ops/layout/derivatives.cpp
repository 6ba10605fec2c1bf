#include "ops/core/precompiled.h"

#include "ops/core/autograd.h"
#include "ops/layout/ops.h"

namespace mmops {
namespace {

// Dimensions are saved among the sizes.
int64_t as_dim(const SymInt& saved) { return saved.guard_int(__FILE__, __LINE__); }

Tensor permute(In x, at::IntArrayRef dims) {
  const Tensor out = below_autograd(ops::permute, x, dims);
  if (History history{"MmopsPermuteBackward", x}) {
    std::vector<SymInt> inverse(dims.size());
    for (size_t i = 0; i < dims.size(); ++i) inverse[c10::maybe_wrap_dim(dims[i], x.dim())] = int64_t(i);
    history.record(out, {{}, inverse}, [](const Backward& b) -> Tensors {
      return {ops::permute(b.grad(), c10::fmap(b.saved.sizes, as_dim))};
    });
  }
  if (has_tangent(x)) set_tangent(out, ops::permute(tangent(x), dims));
  return out;
}

Tensor stack(at::TensorList parts, int64_t dim) {
  // Up here, each conversion records its own derivative.
  if (!has_one_dtype(parts)) return stack(promoted(parts), dim);
  const Tensor out = below_autograd(ops::stack, parts, dim);
  if (History history{"MmopsStackBackward", parts})
    history.record(out, {{}, {dim}},
                   [](const Backward& b) { return ops::unstack(b.grad(), as_dim(b.size())); });
  if (has_tangent(parts)) set_tangent(out, ops::stack(c10::fmap(parts, tangent), dim));
  return out;
}

Tensors unstack(In x, int64_t dim) {
  Tensors parts = below_autograd(ops::unstack, x, dim);
  if (History history{"MmopsUnstackBackward", x})
    history.record(parts, {{}, {dim}}, [](const Backward& b) -> Tensors {
      const Tensor& model = *std::find_if(b.grads.begin(), b.grads.end(), [](In g) { return g.defined(); });
      const Tensor zeros = broadcast_zeros(model, model.sym_sizes());
      return {
          ops::stack(c10::fmap(b.grads, [&](In g) { return g.defined() ? g : zeros; }), as_dim(b.size()))};
    });
  if (has_tangent(x)) {
    const Tensors tangents = ops::unstack(tangent(x), dim);
    for (size_t i = 0; i < parts.size(); ++i) set_tangent(parts[i], tangents[i]);
  }
  return parts;
}

}  // namespace

TORCH_LIBRARY_IMPL(mmops, Autograd, library) {
  library.impl("permute", permute);
  library.impl("stack", stack);
  library.impl("unstack", unstack);
}

}  // namespace mmops
