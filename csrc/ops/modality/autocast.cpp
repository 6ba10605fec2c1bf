// Under autocast, the ops that add rows to a base take floats of any dtype, and return the base's.
#include "ops/core/precompiled.h"

#include "ops/core/autocast.h"
#include "ops/modality/ops.h"
#include "ops/routing/ops.h"

namespace mmops {
namespace {

using NoAutocast = c10::impl::ExcludeDispatchKeyGuard;

// `base` in a dtype that holds `rows` too, so that only their sum is rounded.
Tensor widened(In base, In rows) {
  if (!is_autocast(base) || !is_autocast(rows) || base.scalar_type() == rows.scalar_type()) return base;
  return base.to(c10::promoteTypes(base.scalar_type(), rows.scalar_type()));
}

Tensor cast_like(In tensor, In model) {
  return is_autocast(tensor) && is_autocast(model) ? tensor.to(model.scalar_type()) : tensor;
}

Tensor combine(In given_rows, In slot, In source, OptionalIn given_weights, OptionalIn given_base) {
  const Tensor base = widened(value_of(given_base), given_rows), rows = cast_like(given_rows, base),
               weights = autocast_weights(value_of(given_weights), rows);
  const NoAutocast guard(c10::autocast_dispatch_keyset);
  const Tensor out = ops::combine(rows, slot, source, weights, base);
  return given(given_base) ? out.to(given_base->scalar_type()) : out;
}

Tensor masked_scatter(In given_base, In mask, In given_src, bool accumulate) {
  const Tensor base = accumulate ? widened(given_base, given_src) : given_base,
               src = cast_like(given_src, base);
  const NoAutocast guard(c10::autocast_dispatch_keyset);
  return ops::masked_scatter_rows(base, mask, src, accumulate).to(given_base.scalar_type());
}

void masked_scatter_(In given_base, In mask, In given_src, bool accumulate) {
  const Tensor base = accumulate ? widened(given_base, given_src) : given_base,
               src = cast_like(given_src, base);
  const NoAutocast guard(c10::autocast_dispatch_keyset);
  ops::masked_scatter_rows_(base, mask, src, accumulate);
  if (!base.is_same(given_base)) given_base.copy_(base);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}) {
    library.impl("combine", torch::dispatch(key, TORCH_FN(combine)));
    library.impl("masked_scatter_rows", torch::dispatch(key, TORCH_FN(masked_scatter)));
    library.impl("masked_scatter_rows_", torch::dispatch(key, TORCH_FN(masked_scatter_)));
  }
}

}  // namespace mmops
