#include "ops/core/precompiled.h"

#include "ops/core/autograd.h"
#include "ops/routing/ops.h"

namespace mmops {
namespace {

Tensor dispatch(In x, In slot, In source) {
  const Tensor packed = below_autograd(ops::dispatch, x, slot, source);
  if (History history{"MmopsDispatchBackward", x})
    history.record(packed, {{slot, source}}, [](const Backward& b) -> Tensors {
      const auto [slot, source] = b.tensors<2>();
      return {ops::combine(b.grad(), slot, source, {}, {})};
    });
  if (has_tangent(x)) set_tangent(packed, ops::dispatch(tangent(x), slot, source));
  return packed;
}

Tensor combine(In rows, In slot, In source, OptionalIn optional_weights, OptionalIn optional_base) {
  const Tensor out = below_autograd(ops::combine, rows, slot, source, optional_weights, optional_base);
  const Tensor weights = value_of(optional_weights), base = value_of(optional_base);
  if (History history{"MmopsCombineBackward", {rows, weights, base}})
    history.record(
        out, {{saved_for(weights, rows), slot, source, weights}, {rows.sym_size(0)}}, [](const Backward& b) {
          const auto [rows, slot, source, weights] = b.tensors<4>();
          Tensors grads(3);
          if (b.needs[0]) grads[0] = ops::scaled_dispatch(b.grad(), slot, source, conj_of(weights), b.size());
          if (b.needs[1])
            grads[1] = as_gradient_of(weights, ops::choice_dots(b.grad(), rows.conj(), slot, source));
          if (b.needs[2]) grads[2] = b.grad();
          return grads;
        });
  if (has_tangent({rows, weights, base})) {
    const Tensor sum =
        bilinear_tangent(rows, weights, [&](In r, In w) { return ops::combine(r, slot, source, w, {}); });
    set_tangent(out, has_tangent(base) ? sum.add(tangent(base)) : sum);
  }
  return out;
}

Tensor scaled_dispatch(In x, In slot, In source, OptionalIn optional_weights, SymInt size) {
  const Tensor packed = below_autograd(ops::scaled_dispatch, x, slot, source, optional_weights, size);
  const Tensor weights = value_of(optional_weights);
  if (History history{"MmopsScaledDispatchBackward", {x, weights}})
    history.record(packed, {{saved_for(weights, x), slot, source, weights}}, [](const Backward& b) {
      const auto [x, slot, source, weights] = b.tensors<4>();
      Tensors grads(2);
      if (b.needs[0]) grads[0] = ops::combine(b.grad(), slot, source, conj_of(weights), {});
      if (b.needs[1]) grads[1] = as_gradient_of(weights, ops::choice_dots(x.conj(), b.grad(), slot, source));
      return grads;
    });
  if (has_tangent({x, weights}))
    set_tangent(packed, bilinear_tangent(x, weights, [&](In x, In w) {
                  return ops::scaled_dispatch(x, slot, source, w, size);
                }));
  return packed;
}

Tensor choice_dots(In x, In rows, In slot, In source) {
  const Tensor dots = below_autograd(ops::choice_dots, x, rows, slot, source);
  if (History history{"MmopsChoiceDotsBackward", {x, rows}})
    history.record(dots, {{x, rows, slot, source}}, [](const Backward& b) {
      const auto [x, rows, slot, source] = b.tensors<4>();
      Tensors grads(2);
      if (b.needs[0]) grads[0] = ops::combine(rows.conj(), slot, source, b.grad(), {});
      if (b.needs[1]) grads[1] = ops::scaled_dispatch(x.conj(), slot, source, b.grad(), rows.sym_size(0));
      return grads;
    });
  if (has_tangent({x, rows}))
    set_tangent(dots,
                bilinear_tangent(x, rows, [&](In x, In r) { return ops::choice_dots(x, r, slot, source); }));
  return dots;
}

Tensors split_rows(In x, In slot, In source, In offsets, SymIntArrayRef sizes) {
  Tensors parts = below_autograd(ops::split_rows, x, slot, source, offsets, sizes);
  if (History history{"MmopsSplitRowsBackward", x})
    history.record(parts, {{slot, source, offsets}, sizes.vec()}, [](const Backward& b) -> Tensors {
      const auto [slot, source, offsets] = b.tensors<3>();
      const Tensor& model = *std::find_if(b.grads.begin(), b.grads.end(), [](In g) { return g.defined(); });
      Tensors grads = b.grads;
      std::vector<SymInt> shape = model.sym_sizes().vec();
      for (size_t g = 0; g < grads.size(); ++g) {
        shape[0] = b.saved.sizes[g];
        if (!grads[g].defined()) grads[g] = broadcast_zeros(model, shape);
      }
      return {ops::join_rows(grads, slot, source, offsets)};
    });
  if (has_tangent(x)) {
    const Tensors tangents = ops::split_rows(tangent(x), slot, source, offsets, sizes);
    for (size_t g = 0; g < parts.size(); ++g) set_tangent(parts[g], tangents[g]);
  }
  return parts;
}

Tensor join_rows(at::TensorList parts, In slot, In source, In offsets) {
  const Tensor out = below_autograd(ops::join_rows, parts, slot, source, offsets);
  if (History history{"MmopsJoinRowsBackward", parts})
    history.record(out, {{slot, source, offsets}, c10::fmap(parts, [](In part) { return part.sym_size(0); })},
                   [](const Backward& b) {
                     const auto [slot, source, offsets] = b.tensors<3>();
                     return ops::split_rows(b.grad(), slot, source, offsets, b.saved.sizes);
                   });
  if (has_tangent(parts)) set_tangent(out, ops::join_rows(c10::fmap(parts, tangent), slot, source, offsets));
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(mmops, Autograd, library) {
  library.impl("route_plan", torch::CppFunction::makeFallthrough());
  library.impl("_local_plan", torch::CppFunction::makeFallthrough());
  library.impl("dispatch", dispatch);
  library.impl("combine", combine);
  library.impl("split_rows", split_rows);
  library.impl("join_rows", join_rows);
  library.impl("_scaled_dispatch", scaled_dispatch);
  library.impl("_choice_dots", choice_dots);
}

}  // namespace mmops
