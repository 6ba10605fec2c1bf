// Under autocast, the ops that add rows to a base take floats of any dtype, and return the base's.
#include "ops/core/precompiled.h"

#include "ops/core/autocast.h"
#include "ops/modality/ops.h"
#include "ops/routing/ops.h"

namespace mmops {
namespace {

using NoAutocast = c10::impl::ExcludeDispatchKeyGuard;

Tensor cast_like(In tensor, In model) {
  return is_autocast(tensor) && is_autocast(model) ? tensor.to(model.scalar_type()) : tensor;
}

Tensor combine(In given_rows, In slot, In source, OptionalIn given_weights, OptionalIn base) {
  const Tensor rows = given(base) ? cast_like(given_rows, *base) : given_rows;
  const OptionalTensor weights =
      given(given_weights) ? autocast_weights(*given_weights, rows) : given_weights;
  const NoAutocast guard(c10::autocast_dispatch_keyset);
  return ops::combine(rows, slot, source, weights, base);
}

template <auto& op>
auto masked_scatter(In base, In mask, In given_src, bool accumulate) {
  const Tensor src = cast_like(given_src, base);
  const NoAutocast guard(c10::autocast_dispatch_keyset);
  return op(base, mask, src, accumulate);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}) {
    library.impl("combine", torch::dispatch(key, TORCH_FN(combine)));
    library.impl("masked_scatter_rows", torch::dispatch(key, &masked_scatter<ops::masked_scatter_rows>));
    library.impl("masked_scatter_rows_", torch::dispatch(key, &masked_scatter<ops::masked_scatter_rows_>));
  }
}

}  // namespace mmops
