// Reading the rows of a transposed matrix in any order.
//
// Note [Transposed rows]
// Each element of such a row is in a sector of its own. If enough of the rows are wanted, it is cheaper to
// transpose them all through tiles first. That is done a slab of columns at a time, which bounds the scratch.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/core/registry.h"

namespace mmops {

// Some columns of x: a range of the first dimension of its rows.
struct Slab {
  int64_t dim = 0;  // counted from the end; 0 for all columns
  int64_t first, count;

  // Those columns of a tensor whose rows have the shape of x's.
  Tensor of(In tensor) const { return dim == 0 ? tensor : tensor.narrow(dim, first, count); }
};

// Calls `body(rows, slab)` with the values of `slab.of(x)`, for slabs that cover x. Unless x is transposed,
// and the op reads enough of its rows, that is once, with x itself.
void for_each_slab(const Op& op, const Backend& backend, In x, int64_t leading, int64_t reads,
                   c10::function_ref<void(In rows, Slab slab)> body);

}  // namespace mmops
