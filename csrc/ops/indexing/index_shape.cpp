#include "ops/core/precompiled.h"

#include "ops/indexing/index_shape.h"

namespace mmops {
namespace {

// A size that depends on data is taken not to broadcast.
bool is_one(const SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

bool are_equal(const SymInt& a, const SymInt& b) { return a.sym_eq(b).expect_true(__FILE__, __LINE__); }

// Widens `shape` to take in `other`. False if they do not broadcast.
bool broadcast(c10::SymDimVector& shape, SymIntArrayRef other) {
  if (shape.size() < other.size()) shape.insert(shape.begin(), other.size() - shape.size(), 1);
  SymInt* size = shape.end() - other.size();
  for (const SymInt& extent : other) {
    if (is_one(*size))
      *size = extent;
    else if (!is_one(extent) && !are_equal(*size, extent))
      return false;
    ++size;
  }
  return true;
}

}  // namespace

IndexShape::IndexShape(const Op& op, const Tensor& x, const IndexList& indices, SymIntArrayRef values) {
  TORCH_CHECK(!indices.tensors.empty(), op, "expected at least one index tensor, but there is none");
  TORCH_CHECK(indices.tensors.size() == indices.dims.size(), op,
              "expected a dimension for each index tensor");
  TORCH_CHECK(indices.tensors.size() <= kMaxAxes, op, "expected at most ", kMaxAxes,
              " index tensors, but there are ", indices.tensors.size());

  SymInt most_true = 0;
  int64_t next_dim = 0, nones = 0;
  for (size_t i = 0; i < indices.tensors.size(); ++i) {
    const int64_t dim = indices.dims[i];
    nones += dim - next_dim;
    const Arg index{"indices", indices.tensors[i], int64_t(i) + nones};
    const int64_t consumed = is_mask(index.tensor) ? index->dim() : 1;
    op.check_device(index);
    TORCH_CHECK_INDEX(dim >= next_dim && dim + consumed <= x.dim(), op, "too many indices for x of shape ",
                      x.sym_sizes(), ": ", index, " reaches dimension ", dim + consumed - 1);
    if (is_mask(index.tensor)) {
      const SymIntArrayRef covered = x.sym_sizes().slice(dim, consumed);
      TORCH_CHECK_INDEX(consumed > 0, op, "expected the mask ", index,
                        " to have at least 1 dimension, but it has none");
      TORCH_CHECK_INDEX(std::equal(covered.begin(), covered.end(), index->sym_sizes().begin(), are_equal), op,
                        "expected the mask ", index, " to have shape ", covered, ", like x from dimension ",
                        dim, ", but it has shape ", index->sym_sizes());
      op.check_key_count(index);
      most_true = masks++ == 0 ? index->sym_numel() : most_true.max(index->sym_numel());
    } else {
      TORCH_CHECK_INDEX(index->scalar_type() == at::kInt || index->scalar_type() == at::kLong, op,
                        "expected ", index, " to be int32, int64, bool or uint8, but it is ",
                        index->scalar_type());
      TORCH_CHECK_INDEX(broadcast(entries, index->sym_sizes()), op, "expected ", index,
                        " to broadcast with shape ", SymIntArrayRef(entries), ", but it has shape ",
                        index->sym_sizes());
    }
    while (next_dim < dim) row_dims.push_back(next_dim++);
    while (next_dim < dim + consumed) cell_dims.push_back(next_dim++);
  }
  while (next_dim < x.dim()) row_dims.push_back(next_dim++);

  // Adjacent indices keep their place, and separated ones go to the front.
  position = cell_dims.back() - cell_dims.front() + 1 == int64_t(cell_dims.size()) ? cell_dims.front() : 0;

  if (masks > 0) {
    if (entries.empty()) entries.push_back(1);
    const int64_t in_values = position + int64_t(entries.size()) - 1 - (rank() - int64_t(values.size()));
    index_length = entries.back();
    if (within(in_values, values.size())) values_length = values[in_values];
    if (is_one(index_length)) entries.back() = is_one(values_length) ? most_true : values_length;
  }

  c10::SymDimVector result;
  for (const int64_t dim : row_dims) result.push_back(x.sym_size(dim));
  result.insert(result.begin() + position, entries.begin(), entries.end());
  if (const auto sizes = c10::asIntArrayRefSlowOpt(result))
    TORCH_CHECK(is_addressable(*sizes, x.element_size()), op,
                "expected x[indices] to span fewer than 2^55 bytes, but it has shape ", *sizes);
  const auto fits = [](const SymInt& value, const SymInt& size) {
    return is_one(value) || are_equal(value, size);
  };
  TORCH_CHECK(
      values.size() <= result.size() && std::equal(values.rbegin(), values.rend(), result.rbegin(), fits), op,
      "expected values to broadcast to shape ", SymIntArrayRef(result), ", but they have shape ", values);
}

}  // namespace mmops
