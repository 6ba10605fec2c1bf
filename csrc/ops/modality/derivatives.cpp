#include "ops/core/precompiled.h"

#include <ATen/ops/where.h>

#include "ops/core/autograd.h"
#include "ops/modality/ops.h"
#include "ops/routing/ops.h"
#include "ops/segments/ops.h"

namespace mmops {
namespace {

template <bool kAccumulate>
Tensors masked_scatter_backward(const Backward& b) {
  const auto [mask] = b.tensors<1>();
  Tensors grads(2);
  if (b.needs[0]) grads[0] = kAccumulate ? b.grad() : ops::masked_zero_rows(b.grad(), mask);
  if (b.needs[1]) grads[1] = ops::masked_select_rows(b.grad(), mask, b.size());
  return grads;
}

const char* masked_scatter_name(bool accumulate) {
  return accumulate ? "MmopsMaskedAddRowsBackward" : "MmopsMaskedScatterRowsBackward";
}

void record_masked_scatter(History& history, In out, In mask, In src, bool accumulate) {
  history.record(out, {{mask}, {src.sym_size(0)}},
                 accumulate ? masked_scatter_backward<true> : masked_scatter_backward<false>);
}

Tensor masked_scatter_rows(In base, In mask, In src, bool accumulate) {
  const Tensor out = below_autograd(ops::masked_scatter_rows, base, mask, src, accumulate);
  if (History history{masked_scatter_name(accumulate), {base, src}})
    record_masked_scatter(history, out, mask, src, accumulate);
  if (has_tangent({base, src}))
    set_tangent(out, ops::masked_scatter_rows(tangent(base), mask, tangent(src), accumulate));
  return out;
}

void masked_scatter_rows_in_place(In base, In mask, In src, bool accumulate) {
  History history = History::in_place(masked_scatter_name(accumulate), {base, src});
  below_autograd(ops::masked_scatter_rows_, base, mask, src, accumulate);
  if (history) record_masked_scatter(history, base, mask, src, accumulate);
  if (has_tangent({base, src}))
    ops::masked_scatter_rows_(writable_tangent(base, src), mask, tangent(src), accumulate);
}

Tensor masked_select_rows(In x, In mask, SymInt size) {
  const Tensor out = below_autograd(ops::masked_select_rows, x, mask, size);
  if (History history{"MmopsMaskedSelectRowsBackward", x})
    history.record(out, {{mask}}, [](const Backward& b) -> Tensors {
      const auto [mask] = b.tensors<1>();
      const auto [slot, source, offsets] = ops::route_plan(mask.flatten().to(at::kChar).sub(1), 1, {});
      return {ops::gather_rows(b.grad(), slot.view_symint(mask.sym_sizes()))};
    });
  if (has_tangent(x)) set_tangent(out, ops::masked_select_rows(tangent(x), mask, size));
  return out;
}

Tensor masked_zero_rows(In x, In mask) {
  const Tensor out = below_autograd(ops::masked_zero_rows, x, mask);
  if (History history{"MmopsMaskedZeroRowsBackward", x})
    history.record(out, {{mask}}, [](const Backward& b) -> Tensors {
      return {ops::masked_zero_rows(b.grad(), b.saved.tensors[0])};
    });
  if (has_tangent(x)) set_tangent(out, ops::masked_zero_rows(tangent(x), mask));
  return out;
}

// Each token's row in one side's buffer, or -1 if it is not on that side.
Tensor rows_on_side(In types, In index, bool is_image) {
  const Tensor is_on_side = !is_image ? types.eq(0) : types.is_signed() ? types.gt(0) : types.ne(0);
  return at::where(is_on_side, index, -1);
}

void text_image_gather(In input, In text, In image, In types, In text_index, In image_index) {
  History history = History::in_place("MmopsTextImageGatherBackward", {input, text, image});
  below_autograd(ops::text_image_gather, input, text, image, types, text_index, image_index);
  if (history)
    history.record(input,
                   {{rows_on_side(types, text_index, false), rows_on_side(types, image_index, true)},
                    {text.sym_size(0), image.sym_size(0)}},
                   [](const Backward& b) {
                     const auto rows = b.tensors<2>();
                     Tensors grads(3);
                     if (b.needs[0])
                       grads[0] = ops::masked_zero_rows(b.grad(), rows[0].maximum(rows[1]).ge(0));
                     for (const int side : {0, 1})
                       if (b.needs[1 + side])
                         grads[1 + side] = scatter_sum(b.grad(), {}, rows[side], b.saved.sizes[side]);
                     return grads;
                   });
  if (has_tangent({input, text, image}))
    ops::text_image_gather(writable_tangent(input, {text, image}), tangent(text), tangent(image), types,
                           text_index, image_index);
}

Tensors side_scatter_backward(const Backward& b) {
  const auto [rows] = b.tensors<1>();
  Tensors grads(2);
  if (b.needs[0])
    grads[0] = ops::masked_zero_rows(b.grad(), group_by(rows, b.grad().sym_size(0)).offsets.diff().gt(0));
  if (b.needs[1]) grads[1] = ops::gather_rows(b.grad(), rows);
  return grads;
}

// Each buffer has a node of its own: autograd cannot rebase a view onto a node with several outputs.
void text_image_scatter(In input, In text, In image, In types, In text_index, In image_index) {
  constexpr const char* kName = "MmopsTextImageScatterBackward";
  History text_history = History::in_place(kName, {text, input});
  History image_history = History::in_place(kName, {image, input});
  below_autograd(ops::text_image_scatter, input, text, image, types, text_index, image_index);
  if (text_history)
    text_history.record(text, {{rows_on_side(types, text_index, false)}}, side_scatter_backward);
  if (image_history)
    image_history.record(image, {{rows_on_side(types, image_index, true)}}, side_scatter_backward);
  if (has_tangent({input, text, image}))
    ops::text_image_scatter(tangent(input), writable_tangent(text, {input, image}),
                            writable_tangent(image, {input, text}), types, text_index, image_index);
}

}  // namespace

TORCH_LIBRARY_IMPL(mmops, Autograd, library) {
  library.impl("masked_scatter_rows", masked_scatter_rows);
  library.impl("masked_scatter_rows_", masked_scatter_rows_in_place);
  library.impl("masked_select_rows", masked_select_rows);
  library.impl("text_image_index", torch::CppFunction::makeFallthrough());
  library.impl("masked_zero_rows", masked_zero_rows);
  library.impl("_text_image_gather", text_image_gather);
  library.impl("_text_image_scatter", text_image_scatter);
}

}  // namespace mmops
