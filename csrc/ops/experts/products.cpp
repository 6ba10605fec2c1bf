// The grouped products: on our kernels, else on torch's, else a group at a time.
#include "ops/core/precompiled.h"

#include "ops/experts/products.h"

#include <ATen/ops/_grouped_mm.h>

#include "common/experts/steps.h"
#include "ops/core/autograd.h"
#include "ops/experts/gemms.h"
#include "ops/layers/dense_product.h"
#include "ops/routing/ops.h"
#include "ops/segments/ops.h"

namespace mmops {
namespace {

constexpr const char* kName = "grouped_mlp";

// In order and in range, whatever the offsets are.
Tensor group_ends(const Op& op, const Backend& backend, In offsets, int64_t rows) {
  const Tensor ends = op.empty({offsets.numel() - 1}, at::kInt);
  backend.for_each(GroupEnds{op.indices(offsets), rows, ends.data_ptr<int32_t>()}, ends.numel());
  return ends;
}

// Whether torch's grouped kernel takes it: matrices, by rows or by columns, of whole aligned
// vectors.
bool fits_grouped_mm(In tensor) {
  if (tensor.numel() == 0) return false;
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
  TORCH_CHECK(
      !op.is_capturing(), op,
      "a CUDA graph can capture only 16-bit floats, in widths that are multiples of 8, from sm_80 on: ",
      "other products read the groups' sizes on the host");
  const Tensor on_host = ends.cpu();
  const auto end_of = on_host.accessor<int32_t, 1>();
  int64_t begin = 0;
  for (int64_t g = 0; g < on_host.numel(); begin = end_of[g++]) f(g, begin, end_of[g] - begin);
}

Op checked_operands(In a, In b, In offsets, int64_t b_dims) {
  const Op op(kName, {"rows", a});
  op.check_real({"rows", a});
  op.check_dim({"rows", a}, 2, 2);
  op.check_device({"other", b});
  op.check_same_dtype({"other", b}, {"rows", a});
  op.check_dim({"other", b}, b_dims, b_dims);
  check_offsets(op, offsets);
  return op;
}

Tensor product_shape(In rows, In matrices, In offsets) {
  const Op op = checked_operands(rows, matrices, offsets, 3);
  op.check_shape({"other", matrices}, {offsets.sym_size(0) - 1, rows.sym_size(1), matrices.sym_size(2)},
                 "a matrix for each group");
  return op.empty({rows.sym_size(0), matrices.sym_size(2)}, rows.scalar_type());
}

Tensor product(In rows, In matrices, In offsets) {
  Tensor out = product_shape(rows, matrices, offsets);
  const Op op(kName, {"rows", rows});
  const Backend backend = op.open();
  if (Gemms::serve(backend, out.scalar_type(), rows.size(0), matrices.size(0), rows.size(1), out.size(1))) {
    const Gemms gemms(backend, offsets, rows.size(0));
    gemms.product(Gemms::packed(rows), matrices, StoreProduct{data_of(out)});
    zero_unused_rows(backend, out, gemms.offsets());
    return out;
  }
  const Tensor ends = group_ends(op, backend, offsets, rows.size(0));
  if (has_torch_kernel(backend, out.scalar_type(), ends.numel()) && fits_as_rows(rows) &&
      fits_grouped_mm(matrices) && out.size(1) % 8 == 0) {
    out.reset();
    out = at::_grouped_mm(rows, matrices, ends);
  } else {
    for_each_group(op, ends, [&](int64_t g, int64_t first, int64_t count) {
      if (count > 0) multiply_into(out.narrow(0, first, count), rows.narrow(0, first, count), matrices[g]);
    });
  }
  zero_unused_rows(backend, out, ends);
  return out;
}

Tensor outer_shape(In a, In b, In offsets) {
  const Op op = checked_operands(a, b, offsets, 2);
  op.check_shape({"other", b}, {a.sym_size(0), b.sym_size(1)}, "a row for each row");
  return op.empty({offsets.sym_size(0) - 1, a.sym_size(1), b.sym_size(1)}, a.scalar_type());
}

Tensor outer(In a, In b, In offsets) {
  Tensor out = outer_shape(a, b, offsets);
  const Op op(kName, {"rows", a});
  const Backend backend = op.open();
  if (Gemms::serve(backend, out.scalar_type(), a.size(0), out.size(0), a.size(1), b.size(1))) {
    Gemms(backend, offsets, a.size(0)).outer(Gemms::packed(a), Gemms::packed(b), out);
    return out;
  }
  const Tensor ends = group_ends(op, backend, offsets, a.size(0));
  if (has_torch_kernel(backend, out.scalar_type(), ends.numel()) && fits_as_rows(a) && fits_as_rows(b)) {
    out.reset();
    return at::_grouped_mm(a.t(), b, ends);
  }
  for_each_group(op, ends, [&](int64_t g, int64_t first, int64_t count) {
    multiply_into(out[g], a.narrow(0, first, count).t(), b.narrow(0, first, count));
  });
  return out;
}

Tensor product_autograd(In rows, In matrices, In offsets) {
  const Tensor out = below_autograd(ops::grouped_product, rows, matrices, offsets);
  if (History history{"MmopsGroupedProductBackward", {rows, matrices}})
    history.record(
        out, {{saved_for(matrices, rows), saved_for(rows, matrices), offsets}, {is_transposed(matrices)}},
        [](const Backward& b) -> Tensors {
          const auto [rows, matrices, offsets] = b.tensors<3>();
          return {b.needs[0] ? ops::grouped_product(b.grad(), matrices.mT(), offsets) : Tensor(),
                  b.needs[1] ? grouped_outer(rows, b.grad(), offsets, b.integer(0)) : Tensor()};
        });
  if (has_tangent({rows, matrices}))
    set_tangent(out, bilinear_tangent(rows, matrices,
                                      [&](In a, In b) { return ops::grouped_product(a, b, offsets); }));
  return out;
}

Tensor outer_autograd(In a, In b, In offsets) {
  const Tensor out = below_autograd(ops::grouped_outer, a, b, offsets);
  if (History history{"MmopsGroupedOuterBackward", {a, b}})
    history.record(
        out, {{saved_for(b, a), saved_for(a, b), offsets}}, [](const Backward& backward) -> Tensors {
          const auto [a, b, offsets] = backward.tensors<3>();
          return {backward.needs[0] ? ops::grouped_product(b, backward.grad().mT(), offsets) : Tensor(),
                  backward.needs[1] ? ops::grouped_product(a, backward.grad(), offsets) : Tensor()};
        });
  if (has_tangent({a, b}))
    set_tangent(out, bilinear_tangent(a, b, [&](In a, In b) { return ops::grouped_outer(a, b, offsets); }));
  return out;
}

Tensor checked_offsets_shape(In slot, In source, In offsets) {
  const Op op(kName, {"slot", slot});
  check_plan(op, slot, source);
  return op.empty(check_offsets(op, offsets) + 1, offsets.scalar_type());
}

Tensor checked_offsets(In slot, In source, In offsets) {
  const Tensor copy = checked_offsets_shape(slot, source, offsets);
  const Op op(kName, {"slot", slot});
  op.open().for_each(CheckPairing{{op.indices(slot), op.indices(source)}, op.indices(offsets)}, slot.numel());
  return copy.copy_(offsets);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<product_shape, product, product_autograd>(
      library, "_grouped_product(Tensor rows, Tensor matrices, Tensor offsets) -> Tensor");
  define<outer_shape, outer, outer_autograd>(library,
                                             "_grouped_outer(Tensor a, Tensor b, Tensor offsets) -> Tensor");
  define_discrete<checked_offsets_shape, checked_offsets>(
      library, "_checked_offsets(Tensor slot, Tensor source, Tensor offsets) -> Tensor");
}

}  // namespace mmops
