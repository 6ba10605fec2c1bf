#include "ops/core/precompiled.h"

#include "ops/layout/slabs.h"

#include "ops/layout/ops.h"

namespace mmops {
namespace {

// Smaller tensors are cached, and not worth a launch.
constexpr int64_t kMinTransposedBytes = 1 << 20;
constexpr int64_t kMostRowsPerRead = 4;
// Slabs that fit in L2 are too short to fill a GPU: with 21 MB, a sum takes a third longer on an H200.
constexpr int64_t kSlabBytes = 256 << 20, kMinSlabRowBytes = 128;

}  // namespace

void for_each_slab(const Op& op, const Backend& backend, In x, int64_t leading, int64_t reads,
                   c10::function_ref<void(In, Slab)> body) {
  const bool is_transposed = x.dim() > leading && x.stride(leading - 1) == 1 && x.size(leading - 1) > 1 &&
                             x.size(leading) > 1 && x.stride(-1) > 1;
  if (!is_transposed || x.nbytes() < kMinTransposedBytes) return body(x, {});
  const int64_t rows = x.nbytes() / row_bytes(x, leading);
  if (ceil_div(rows, kMostRowsPerRead) > reads) return body(x, {});

  const int64_t columns = x.size(leading), column_bytes = row_bytes(x, leading + 1);
  const int64_t step = ceil_div(kMinSlabRowBytes, column_bytes);
  const int64_t width = std::max<int64_t>(kSlabBytes / rows / column_bytes / step, 1) * step;
  for (int64_t first = 0; first < columns; first += width) {
    const Slab slab{leading - x.dim(), first, std::min(width, columns - first)};
    body(dense_copy(op, backend, slab.of(x)), slab);
  }
}

}  // namespace mmops
