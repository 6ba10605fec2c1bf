// segment_softmax: a composite of segment reductions and gathers.
#include "ops/core/precompiled.h"

#include "ops/layers/operands.h"
#include "ops/modality/ops.h"
#include "ops/segments/ops.h"

namespace mmops {
namespace {

Tensor segment_softmax(In x, In offsets) {
  const Op op("segment_softmax", {"x", x});
  op.check_real({"x", x});
  op.check_dim({"x", x}, 1);
  check_offsets(op, offsets);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor ids = ops::segment_ids(offsets, x.sym_size(0));
  const Tensor tops = ops::gather_rows(ops::segment_reduce(x.detach(), offsets, {}, {}, "max"), ids);
  const Tensor terms = widened(ops::masked_zero_rows(x, ids.lt(0))).sub(tops).exp();
  // Only an empty segment's sum is below 1.
  const Tensor sums = ops::segment_reduce(terms, offsets, {}, {}, "sum").clamp_min(1);
  return terms.mul(ops::gather_rows(sums.reciprocal(), ids)).to(x.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_composite<segment_softmax>(library, "segment_softmax(Tensor x, Tensor offsets) -> Tensor");
}

}  // namespace mmops
