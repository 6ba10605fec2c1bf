// Routing by a mask or by token type: the masked row ops and the text/image ops.
#include "ops/core/precompiled.h"

#include "ops/modality/ops.h"

#include <ATen/Context.h>

#include "common/map/modality_steps.h"
#include "common/move/modality_routes.h"
#include "common/reduce/choices.h"
#include "ops/core/overlap.h"
#include "ops/core/radix_sort.h"

namespace mmops {
namespace {

void check_mask(const Op& op, In mask, Arg rows) {
  op.check_device({"mask", mask});
  TORCH_CHECK(mask.scalar_type() == at::kBool, op, "expected mask to be bool, but it is ",
              mask.scalar_type());
  op.check_dim({"mask", mask}, 0, rows->dim());
  op.check_shape({"mask", mask}, rows->sym_sizes().slice(0, mask.dim()),
                 "the dimensions that number the rows");
  op.check_key_count({"mask", mask});
}

void check_masked_scatter(const Op& op, In base, In mask, In src, bool accumulate) {
  check_mask(op, mask, {"base", base});
  op.check_same_rows({"src", src}, {"base", base}, 1, mask.dim());
  if (accumulate) op.check_summable({"base", base});
}

// `out` is either `base` or a fresh tensor.
void masked_scatter(const Op& op, In out, In base, In mask, In src, bool accumulate) {
  scatter_by_mask(op, op.open(), mask, src.size(0), accumulate,
                  {ReduceKind::kSum, accumulate ? dtype_of(base) : Dtype{}, row_bytes(src), op.rows(src),
                   op.rows(out, mask.dim()), op.rows(base, mask.dim())});
}

Tensor masked_scatter_rows_shape(In base, In mask, In src, bool accumulate) {
  const Op op("masked_scatter_rows", {"base", base});
  check_masked_scatter(op, base, mask, src, accumulate);
  return op.empty(base.sym_sizes(), base.scalar_type());
}

Tensor masked_scatter_rows(In base, In mask, In src, bool accumulate) {
  const Tensor out = masked_scatter_rows_shape(base, mask, src, accumulate);
  masked_scatter(Op("masked_scatter_rows", {"base", base}), out, base, mask, src, accumulate);
  return out;
}

void masked_scatter_rows_in_place_shape(In base, In mask, In src, bool accumulate) {
  check_masked_scatter(Op("masked_scatter_rows_", {"base", base}), base, mask, src, accumulate);
}

void masked_scatter_rows_in_place(In base, In mask, In src, bool accumulate) {
  masked_scatter_rows_in_place_shape(base, mask, src, accumulate);
  const Op op("masked_scatter_rows_", {"base", base});
  op.check_writable({"base", base}, {{"mask", mask}, {"src", src}});
  masked_scatter(op, base, base, apart_from(base, mask), as_stored_in(base, src), accumulate);
}

Tensor masked_select_rows_shape(In x, In mask, SymInt size) {
  const Op op("masked_select_rows", {"x", x});
  check_mask(op, mask, {"x", x});
  TORCH_SYM_CHECK(size.sym_ge(0), op, "expected size to be at least 0, but it is ", size);
  return op.empty_rows(size, x, mask.dim());
}

Tensor masked_select_rows(In x, In mask, SymInt size) {
  const Tensor out = masked_select_rows_shape(x, mask, size);
  const Op op("masked_select_rows", {"x", x});
  const Backend backend = op.open();
  const Tensor source = op.empty({mask.numel()}, at::kInt);
  SortOutputs ranked{nullptr, source.data_ptr<int32_t>()};
  ranked.check = {out.size(0), /*exact=*/false};
  sort_keys(op, backend, {op.labels(mask), KeyKind::kMask, 1}, ranked);
  backend.move_rows(
      GatherRoute{{}, op.rows(x, mask.dim()), op.rows(out), op.indices(source), FaultKind::kIndex},
      {row_bytes(out)});
  return out;
}

Tensor masked_zero_rows_shape(In x, In mask) {
  const Op op("masked_zero_rows", {"x", x});
  check_mask(op, mask, {"x", x});
  return op.empty(x.sym_sizes(), x.scalar_type());
}

Tensor masked_zero_rows(In x, In mask) {
  const Tensor out = masked_zero_rows_shape(x, mask);
  const Op op("masked_zero_rows", {"x", x});
  op.open().move_rows(
      MaskedRoute{{}, op.rows(x, mask.dim()), {}, op.rows(out, mask.dim()), op.labels(mask), nullptr},
      {row_bytes(x, mask.dim())});
  return out;
}

// For programs exported with the first release, which call `_masked_zero_rows`.
Tensor masked_zero_rows_alias(In x, In mask) { return ops::masked_zero_rows(x, mask); }

std::tuple<Tensor, Tensor> text_image_index_shape(In types) {
  const Op op("text_image_index", {"token_type_ids", types});
  op.check_labels({"token_type_ids", types});
  op.check_dim({"token_type_ids", types}, 1, 1);
  op.check_key_count({"token_type_ids", types});
  return {op.empty(types.sym_sizes(), at::kInt), op.empty(types.sym_sizes(), at::kInt)};
}

std::tuple<Tensor, Tensor> text_image_index(In types) {
  const auto [text, image] = text_image_index_shape(types);
  const Op op("text_image_index", {"token_type_ids", types});
  const Backend backend = op.open();
  const Tensor offsets = op.empty({3}, at::kInt);
  const SortOutputs sorted{text.data_ptr<int32_t>(), nullptr, offsets.data_ptr<int32_t>()};
  sort_keys(op, backend, {op.labels(types), KeyKind::kSide, 2}, sorted);
  backend.for_each(SideRanks{sorted.slot, image.data_ptr<int32_t>(), sorted.offsets}, types.numel());
  return {text, image};
}

void text_image_shape(In input, In text, In image, In types, In text_index, In image_index) {
  const Op op("text_image_gather_scatter", {"input", input});
  op.check_dim({"input", input}, 1);
  op.check_same_rows({"text_input", text}, {"input", input});
  op.check_same_rows({"image_input", image}, {"input", input});
  op.check_labels({"token_type_ids", types});
  op.check_indices({"text_index", text_index});
  op.check_indices({"image_index", image_index});
  for (const Arg arg :
       {Arg{"token_type_ids", types}, {"text_index", text_index}, {"image_index", image_index}})
    op.check_shape(arg, input.sym_size(0), "an entry for each row of input");
}

template <bool kIsScatter>
void text_image(In input, In text, In image, In types, In text_index, In image_index) {
  text_image_shape(input, text, image, types, text_index, image_index);
  const Op op("text_image_gather_scatter", {"input", input});
  const Arg tokens{"input", input}, buffers[] = {{"text_input", text}, {"image_input", image}};
  const auto readable = [&](In index) {
    return (kIsScatter ? apart_from(text, apart_from(image, index)) : apart_from(input, index)).resolve_neg();
  };
  const Tensor keys = readable(types), indices[] = {readable(text_index), readable(image_index)};

  TextImageRoute route{{},        {}, {}, op.labels(keys), {op.indices(indices[0]), op.indices(indices[1])},
                       kIsScatter};
  Tensor sources[2];
  for (const int side : {0, 1}) {
    const Arg &from = kIsScatter ? tokens : buffers[side], &to = kIsScatter ? buffers[side] : tokens;
    op.check_writable(to, {from,
                           buffers[!side],
                           {"token_type_ids", types},
                           {"text_index", text_index},
                           {"image_index", image_index}});
    sources[side] =
        as_stored_in(to.tensor, kIsScatter ? apart_from(buffers[!side].tensor, input) : from.tensor);
    route.from[side] = op.rows(sources[side]);
    route.to[side] = op.rows(to.tensor);
  }
  TORCH_CHECK(!kIsScatter || !may_overlap(text, image), op,
              "cannot write to text_input and image_input: they may share memory");

  const Backend backend = op.open();
  Tensor superseded;
  if (kIsScatter && row_bytes(input) > 0 && at::globalContext().deterministicAlgorithms()) {
    const int64_t tokens = types.numel();
    superseded = find_superseded(op, backend, tokens, text.size(0) + image.size(0), [&](uint64_t* entries) {
      backend.for_each(TextImageTargets{route.types,
                                        {route.indices[0], route.indices[1]},
                                        {text.size(0), image.size(0)},
                                        EntryFormat::of(tokens),
                                        entries},
                       tokens);
    });
    route.superseded = superseded.data_ptr<bool>();
  }
  backend.move_rows(route, {row_bytes(input)});
}

// If one op declared all three writes, a compiled scatter would bump the version of `input`, and so break
// an earlier backward.
void text_image_gather_scatter(In input, In text, In image, In types, In text_index, In image_index,
                               bool is_scatter) {
  (is_scatter ? ops::text_image_scatter : ops::text_image_gather)(input, text, image, types, text_index,
                                                                  image_index);
}

}  // namespace

void scatter_by_mask(const Op& op, const Backend& backend, const Tensor& mask, int64_t expected,
                     bool accumulate, const Reduction& job) {
  const Tensor rank = op.empty({mask.numel()}, at::kInt);
  SortOutputs ranked{rank.data_ptr<int32_t>()};
  ranked.check = {expected, /*exact=*/true};
  sort_keys(op, backend, {op.labels(mask), KeyKind::kMask, 1}, ranked);

  const bool in_place = job.out.data == job.base.data;
  if (accumulate)
    backend.reduce_rows(Choices{{}, mask.numel(), mask.numel(), 1, op.indices(rank), in_place}, job);
  else
    backend.move_rows(MaskedRoute{{}, in_place ? Rows{} : job.base, job.rows, job.out, {}, ranked.slot},
                      {job.row_bytes});
}

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<masked_scatter_rows_shape, masked_scatter_rows>(
      library, "masked_scatter_rows(Tensor base, Tensor mask, Tensor src, bool accumulate=False) -> Tensor");
  define_in_place<ops::masked_scatter_rows_, masked_scatter_rows_in_place_shape, masked_scatter_rows_in_place,
                  0>(
      library, "masked_scatter_rows_(Tensor(a!) base, Tensor mask, Tensor src, bool accumulate=False) -> ()");
  define<masked_select_rows_shape, masked_select_rows>(
      library, "masked_select_rows(Tensor x, Tensor mask, SymInt size) -> Tensor");
  define<masked_zero_rows_shape, masked_zero_rows>(library,
                                                   "masked_zero_rows(Tensor x, Tensor mask) -> Tensor");
  define<text_image_index_shape, text_image_index>(
      library, "text_image_index(Tensor token_type_ids) -> (Tensor text_index, Tensor image_index)");
  define_composite<text_image_gather_scatter>(
      library,
      "text_image_gather_scatter(Tensor(a!) input, Tensor(b!) text_input, Tensor(c!) image_input, "
      "Tensor token_type_ids, Tensor text_index, Tensor image_index, bool is_scatter) -> ()");

  define_composite<masked_zero_rows_alias>(library, "_masked_zero_rows(Tensor x, Tensor mask) -> Tensor");
  define_in_place<ops::text_image_scatter, text_image_shape, text_image<true>, 1, 2>(
      library,
      "_text_image_scatter(Tensor input, Tensor(a!) text_input, "
      "Tensor(b!) image_input, Tensor token_type_ids, "
      "Tensor text_index, Tensor image_index) -> ()");
  define_in_place<ops::text_image_gather, text_image_shape, text_image<false>, 0>(
      library,
      "_text_image_gather(Tensor(a!) input, Tensor text_input, Tensor image_input, Tensor token_type_ids, "
      "Tensor text_index, Tensor image_index) -> ()");
}

}  // namespace mmops
