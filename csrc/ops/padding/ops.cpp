// unpad and repad. Each is the other's adjoint.
#include "ops/core/precompiled.h"

#include "ops/padding/ops.h"

#include "ops/core/autograd.h"
#include "ops/core/radix_sort.h"

namespace mmops {
namespace {

using Unpadded = std::tuple<Tensor, Tensor>;

void check_padding_mask(const Op& op, In mask) {
  op.check_device({"mask", mask});
  TORCH_CHECK(mask.scalar_type() == at::kBool, op, "expected mask to be bool, but it is ",
              mask.scalar_type());
  op.check_dim({"mask", mask}, 2, 2);
  op.check_key_count({"mask", mask});
}

Unpadded unpad_shape(In x, In mask, SymInt size) {
  const Op op("unpad", {"x", x});
  op.check_dim({"x", x}, 2);
  check_padding_mask(op, mask);
  op.check_shape({"mask", mask}, x.sym_sizes().slice(0, 2), "the first two dimensions of x");
  TORCH_SYM_CHECK(size.sym_ge(0), op, "expected size to be at least 0, but it is ", size);
  return {op.empty_rows(size, x, 2), op.empty(x.sym_size(0) + 1, at::kInt)};
}

Unpadded unpad(In x, In mask, SymInt size) {
  const auto [rows, offsets] = unpad_shape(x, mask, size);
  const Op op("unpad", {"x", x});
  const Backend backend = op.open();
  const Tensor source = op.empty({mask.numel()}, at::kInt);
  SortOutputs ranked{nullptr, source.data_ptr<int32_t>()};
  ranked.check = {rows.size(0), /*exact=*/false};
  sort_keys(op, backend, {op.labels(mask), KeyKind::kMask, 1}, ranked);
  backend.for_each(SequenceOffsets{ranked.source, min(mask.numel(), rows.size(0)), mask.size(1),
                                   offsets.data_ptr<int32_t>()},
                   offsets.numel());
  backend.move_rows(GatherRoute{{}, op.rows(x, 2), op.rows(rows), op.indices(source), FaultKind::kIndex},
                    {row_bytes(rows)});
  return {rows, offsets};
}

Tensor repad_shape(In rows, In mask) {
  const Op op("repad", {"rows", rows});
  op.check_dim({"rows", rows}, 1);
  check_padding_mask(op, mask);
  return op.empty_rows(mask.sym_sizes(), rows);
}

Tensor repad(In rows, In mask) {
  const Tensor out = repad_shape(rows, mask);
  const Op op("repad", {"rows", rows});
  const Backend backend = op.open();
  const Tensor slot = op.empty({mask.numel()}, at::kInt);
  SortOutputs ranked{slot.data_ptr<int32_t>()};
  ranked.check = {rows.size(0), /*exact=*/false};
  sort_keys(op, backend, {op.labels(mask), KeyKind::kMask, 1}, ranked);
  backend.move_rows(GatherRoute{{}, op.rows(rows), op.rows(out, 2), op.indices(slot), FaultKind::kSlot},
                    {row_bytes(rows)});
  return out;
}

Unpadded unpad_autograd(In x, In mask, SymInt size) {
  const auto [rows, offsets] = below_autograd(ops::unpad, x, mask, size);
  if (History history{"MmopsUnpadBackward", x})
    history.record(rows, {{mask}},
                   [](const Backward& b) -> Tensors { return {ops::repad(b.grad(), b.saved.tensors[0])}; });
  if (has_tangent(x)) set_tangent(rows, std::get<0>(ops::unpad(tangent(x), mask, size)));
  return {rows, offsets};
}

Tensor repad_autograd(In rows, In mask) {
  const Tensor out = below_autograd(ops::repad, rows, mask);
  if (History history{"MmopsRepadBackward", rows})
    history.record(out, {{mask}, {rows.sym_size(0)}}, [](const Backward& b) -> Tensors {
      return {std::get<0>(ops::unpad(b.grad(), b.saved.tensors[0], b.size()))};
    });
  if (has_tangent(rows)) set_tangent(out, ops::repad(tangent(rows), mask));
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<unpad_shape, unpad, unpad_autograd>(
      library, "unpad(Tensor x, Tensor mask, SymInt size) -> (Tensor rows, Tensor offsets)");
  define<repad_shape, repad, repad_autograd>(library, "repad(Tensor rows, Tensor mask) -> Tensor");
}

}  // namespace mmops
