// The grouped products, on torch's kernels.
#include "ops/core/precompiled.h"

#include "ops/experts/products.h"

#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/mm.h>

#include "common/experts/steps.h"
#include "ops/core/autograd.h"

namespace mmops {
namespace {

constexpr const char* kName = "grouped_mlp";

Tensor group_ends_shape(In offsets, SymInt) {
  const Op op(kName, {"offsets", offsets});
  op.check_indices({"offsets", offsets});
  op.check_dim({"offsets", offsets}, 1, 1);
  return op.empty(offsets.sym_size(0) - 1, at::kInt);
}

Tensor group_ends(In offsets, SymInt rows) {
  const Tensor ends = group_ends_shape(offsets, rows);
  const Op op(kName, {"offsets", offsets});
  op.open().for_each(GroupEnds{op.indices(offsets), rows.expect_int(), ends.data_ptr<int32_t>()},
                     ends.numel());
  return ends;
}

// Whether torch's grouped kernel takes it: bfloat16 matrices, by rows or by columns, of whole aligned
// vectors.
bool fits_grouped_mm(In tensor) {
  if (!tensor.is_cuda() || tensor.scalar_type() != at::kBFloat16 || tensor.numel() == 0) return false;
  const int64_t dense = tensor.stride(-1) == 1 ? tensor.dim() - 1 : tensor.dim() - 2;
  uint64_t bytes = reinterpret_cast<uintptr_t>(data_of(tensor)) | tensor.size(-1) * tensor.element_size();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (dim == dense) continue;
    if (tensor.stride(dim) < tensor.size(dense)) return false;
    bytes |= tensor.stride(dim) * tensor.element_size();
  }
  return tensor.stride(dense) == 1 && bytes % kVecBytes == 0;
}

bool fits_as_rows(In tensor) { return fits_grouped_mm(tensor) && tensor.stride(1) == 1; }

// Calls `f(group, first row, rows)` for each group. On CUDA it syncs.
template <class F>
void for_each_group(const Op& op, In ends, F f) {
  TORCH_CHECK(!op.is_capturing(), op, "a CUDA graph can capture only bfloat16 with rows of whole 16 bytes: ",
              "other products read the groups' sizes on the host");
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor on_host = ends.cpu();
  const auto end_of = on_host.accessor<int32_t, 1>();
  int64_t begin = 0;
  for (int64_t g = 0; g < on_host.numel(); begin = end_of[g++]) f(g, begin, end_of[g] - begin);
}

Op checked(In a, In b, In ends, int64_t b_dims) {
  const Op op(kName, {"rows", a});
  op.check_real({"rows", a});
  op.check_dim({"rows", a}, 2, 2);
  op.check_device({"other", b});
  op.check_same_dtype({"other", b}, {"rows", a});
  op.check_dim({"other", b}, b_dims, b_dims);
  op.check_device({"ends", ends});
  TORCH_CHECK(ends.scalar_type() == at::kInt && ends.dim() == 1 && ends.is_contiguous(), op,
              "expected ends to come from _group_ends");
  return op;
}

Tensor product_shape(In rows, In matrices, In ends) {
  const Op op = checked(rows, matrices, ends, 3);
  op.check_shape({"other", matrices}, {ends.sym_size(0), rows.sym_size(1), matrices.sym_size(2)},
                 "a matrix for each group");
  return op.empty({rows.sym_size(0), matrices.sym_size(2)}, rows.scalar_type());
}

Tensor product(In rows, In matrices, In ends) {
  const Op op = checked(rows, matrices, ends, 3);
  const Backend backend = op.open();
  Tensor out;
  if (fits_as_rows(rows) && fits_grouped_mm(matrices)) {
    out = at::_grouped_mm(rows, matrices, ends);
  } else {
    out = product_shape(rows, matrices, ends);
    for_each_group(op, ends, [&](int64_t g, int64_t first, int64_t count) {
      Tensor part = out.narrow(0, first, count);
      if (count > 0) at::mm_out(part, rows.narrow(0, first, count), matrices[g]);
    });
  }
  const int32_t* last_end = ends.numel() == 0 ? nullptr : ends.const_data_ptr<int32_t>() + ends.numel() - 1;
  backend.for_each(ZeroUnusedRows{last_end, reinterpret_cast<uint16_t*>(data_of(out)), row_bytes(out) / 2},
                   out.size(0) * ZeroUnusedRows::kStepsPerRow);
  return out;
}

Tensor outer_shape(In a, In b, In ends) {
  const Op op = checked(a, b, ends, 2);
  op.check_shape({"other", b}, {a.sym_size(0), b.sym_size(1)}, "a row for each row");
  return op.empty({ends.sym_size(0), a.sym_size(1), b.sym_size(1)}, a.scalar_type());
}

Tensor outer(In a, In b, In ends) {
  const Op op = checked(a, b, ends, 2);
  if (fits_as_rows(a) && fits_as_rows(b)) return at::_grouped_mm(a.t(), b, ends);
  const Tensor out = outer_shape(a, b, ends);
  for_each_group(op, ends, [&](int64_t g, int64_t first, int64_t count) {
    Tensor part = out[g];
    at::mm_out(part, a.narrow(0, first, count).t(), b.narrow(0, first, count));
  });
  return out;
}

Tensor product_autograd(In rows, In matrices, In ends) {
  const Tensor out = below_autograd(ops::grouped_product, rows, matrices, ends);
  if (History history{"MmopsGroupedProductBackward", {rows, matrices}})
    history.record(out, {{saved_for(matrices, rows), saved_for(rows, matrices), ends}},
                   [](const Backward& b) -> Tensors {
                     const auto [rows, matrices, ends] = b.tensors<3>();
                     return {b.needs[0] ? ops::grouped_product(b.grad(), matrices.mT(), ends) : Tensor(),
                             b.needs[1] ? ops::grouped_outer(rows, b.grad(), ends) : Tensor()};
                   });
  if (has_tangent({rows, matrices}))
    set_tangent(
        out, bilinear_tangent(rows, matrices, [&](In a, In b) { return ops::grouped_product(a, b, ends); }));
  return out;
}

Tensor outer_autograd(In a, In b, In ends) {
  const Tensor out = below_autograd(ops::grouped_outer, a, b, ends);
  if (History history{"MmopsGroupedOuterBackward", {a, b}})
    history.record(out, {{saved_for(b, a), saved_for(a, b), ends}}, [](const Backward& backward) -> Tensors {
      const auto [a, b, ends] = backward.tensors<3>();
      return {backward.needs[0] ? ops::grouped_product(b, backward.grad().mT(), ends) : Tensor(),
              backward.needs[1] ? ops::grouped_product(a, backward.grad(), ends) : Tensor()};
    });
  if (has_tangent({a, b}))
    set_tangent(out, bilinear_tangent(a, b, [&](In a, In b) { return ops::grouped_outer(a, b, ends); }));
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_discrete<group_ends_shape, group_ends>(library,
                                                "_group_ends(Tensor offsets, SymInt rows) -> Tensor");
  define<product_shape, product, product_autograd>(
      library, "_grouped_product(Tensor rows, Tensor matrices, Tensor ends) -> Tensor");
  define<outer_shape, outer, outer_autograd>(library,
                                             "_grouped_outer(Tensor a, Tensor b, Tensor ends) -> Tensor");
}

}  // namespace mmops
