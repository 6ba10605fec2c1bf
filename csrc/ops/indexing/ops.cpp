// index_put, in place and not.
#include "ops/core/precompiled.h"

#include "ops/indexing/ops.h"

#include <ATen/ops/empty_like.h>

#include "ops/core/overlap.h"
#include "ops/indexing/indexer.h"

namespace mmops {
namespace {

using OptionalIndices = c10::List<OptionalTensor>;

template <bool kInPlace>
Op put_op(In x) {
  return {kInPlace ? "index_put_" : "index_put", {"x", x}};
}

void check_values(const Op& op, In x, In values, bool accumulate) {
  op.check_device({"values", values});
  op.check_same_dtype({"values", values}, {"x", x});
  if (accumulate && x.scalar_type() != at::kBool) op.check_summable({"x", x});
}

template <bool kInPlace>
auto put_shape(In x, at::TensorList indices, at::IntArrayRef dims, In values, bool accumulate, bool) {
  const Op op = put_op<kInPlace>(x);
  check_values(op, x, values, accumulate);
  IndexShape(op, x, {indices, dims}, values.sym_sizes());
  if constexpr (!kInPlace) return at::empty_like(x);
}

Tensor put(In x, at::TensorList indices, at::IntArrayRef dims, In values, bool accumulate,
           bool allow_atomics) {
  const Tensor out = put_shape<false>(x, indices, dims, values, accumulate, allow_atomics);
  const Op op = put_op<false>(x);
  Indexer indexer(op, x, {indices, dims}, values.sym_sizes());
  indexer.put(out.copy_(x), values, accumulate, allow_atomics);
  return out;
}

void put_in_place(In x, at::TensorList indices, at::IntArrayRef dims, In values, bool accumulate,
                  bool allow_atomics) {
  const Op op = put_op<true>(x);
  check_values(op, x, values, accumulate);
  op.check_writable({"x", x}, {{"values", values}});
  for (const Tensor& index : indices) op.check_writable({"x", x}, {{"an index", index}});
  const std::vector<Tensor> safe = c10::fmap(indices, [&](In index) { return apart_from(x, index); });
  Indexer(op, x, {safe, dims}, values.sym_sizes()).put(x, as_stored_in(x, values), accumulate, allow_atomics);
}

Tensor take_shape(In x, at::TensorList indices, at::IntArrayRef dims, SymIntArrayRef shape) {
  const Op op("index_put (derivative)", {"x", x});
  IndexShape(op, x, {indices, dims}, shape);
  return op.empty(shape, x.scalar_type());
}

Tensor take(In x, at::TensorList indices, at::IntArrayRef dims, SymIntArrayRef shape) {
  const Tensor values = take_shape(x, indices, dims, shape);
  const Op op("index_put (derivative)", {"x", x});
  Indexer(op, x, {indices, dims}, shape).take(x, values);
  return values;
}

// Drops the Nones and brings CPU operands to the device with PyTorch's own ops, which autograd and fake
// tensors understand. The private op then sees one device.
template <bool kInPlace>
auto index_put(In x, const OptionalIndices& optional_indices, In given_values, bool accumulate,
               bool allow_atomics) {
  const Op op = put_op<kInPlace>(x);
  op.check_dense({"values", given_values});
  c10::SmallVector<Tensor, 4> indices;
  c10::DimVector dims;
  int64_t dim = 0;
  for (size_t i = 0; i < optional_indices.size(); ++i) {
    const OptionalTensor index = optional_indices[i];
    if (given(index)) {
      op.check_dense({"indices", *index, int64_t(i)});
      const bool is_copied = index->is_cpu() && !x.is_cpu();
      if (is_copied) op.check_not_capturing(*index, "indices on the CPU");
      indices.push_back(is_copied ? index->to(x.device()) : *index);
      dims.push_back(dim);
    }
    dim += given(index) && is_mask(*index) ? index->dim() : 1;
  }
  TORCH_CHECK_INDEX(dim <= x.dim(), op, "too many indices for x of shape ", x.sym_sizes(), ": they cover ",
                    dim, " dimensions");

  Tensor values = given_values;
  if (values.is_cpu() && !x.is_cpu() && values.dim() == 0)  // fill_ reads it now, and passes it by value
    values = x.new_empty({}, values.options().device(x.device())).fill_(values);

  if constexpr (kInPlace)
    ops::put_(x, indices, dims, values, accumulate, allow_atomics);
  else
    return ops::put(x, indices, dims, values, accumulate, allow_atomics);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_composite<index_put<false>>(library,
                                     "index_put(Tensor x, Tensor?[] indices, Tensor values, bool "
                                     "accumulate=False, bool allow_atomics=False) -> Tensor");
  define_composite<index_put<true>>(library,
                                    "index_put_(Tensor(a!) x, Tensor?[] indices, Tensor values, bool "
                                    "accumulate=False, bool allow_atomics=False) -> ()");
  // torch.jit.trace cannot record a list with Nones, so it records the private ops.
  for (const char* name : {"index_put", "index_put_"})
    library.impl(name, torch::dispatch(c10::DispatchKey::Tracer, torch::CppFunction::makeFallthrough()));

  define<put_shape<false>, put>(library,
                                "_put(Tensor x, Tensor[] indices, int[] dims, Tensor values, bool "
                                "accumulate, bool allow_atomics) -> Tensor");
  define_in_place<ops::put_, put_shape<true>, put_in_place, 0>(
      library,
      "_put_(Tensor(a!) x, Tensor[] indices, int[] dims, Tensor values, bool accumulate, bool allow_atomics) "
      "-> ()");
  define<take_shape, take>(library,
                           "_take(Tensor x, Tensor[] indices, int[] dims, SymInt[] shape) -> Tensor");
}

}  // namespace mmops
