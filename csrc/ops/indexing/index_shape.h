// The shapes of advanced indexing, as aten.index_put defines them.
#pragma once

#include <c10/core/SymIntArrayRef.h>

#include "ops/core/op.h"

namespace mmops {

// The index tensors that are not None, and the first dimension of x that each consumes.
struct IndexList {
  at::TensorList tensors;
  at::IntArrayRef dims;
};

inline bool is_mask(const Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// How `x[indices]` is laid out, and how values of some shape broadcast to it. Making one checks them all.
struct IndexShape {
  IndexShape(const Op& op, const Tensor& x, const IndexList& indices, SymIntArrayRef values);

  c10::DimVector cell_dims, row_dims;  // of x: the indexed dimensions, and the others
  c10::SymDimVector entries;           // the shape that the indices broadcast to
  int64_t position;                    // of the entries among the dimensions of the result
  int masks = 0;
  // With masks: the last extent of the entries according to the integer indices and to the values, or 1 where
  // they broadcast. If both are 1, only the device knows it, and `entries` ends with an upper bound.
  SymInt index_length = 1, values_length = 1;

  int64_t rank() const { return entries.size() + row_dims.size(); }
  // The dimension of the result that a dimension of a row becomes.
  int64_t result_dim(int64_t row_dim) const {
    return row_dim < position ? row_dim : row_dim + entries.size();
  }
};

}  // namespace mmops
