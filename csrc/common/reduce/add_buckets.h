// Adding many scalars to their cells reproducibly, without a sort. Only CUDA has this job.
//
// Note [Buckets]
// The entries are dealt into buckets of neighbouring cells, and a block adds up a bucket in shared memory,
// with atomics. It first finds each cell's largest term, and then adds in fixed point, with 45 bits below
// that term's top. Integer sums do not depend on their order, so the dealing need not be stable. A bucket
// with very many entries is a long segment, whose row is all its cells: see Note [Long segments].
#pragma once

#include "common/reduce/scatter_add.h"

namespace mmops {

struct AddBuckets : ScatterAdd {
  static constexpr int kCellBits = 13, kCells = 1 << kCellBits;  // of a bucket
  static constexpr int kSharedBytes = 12 * kCells;
  static constexpr int kMaxBuckets = 1024;
  // Fewer cells are sorted in one pass, and would make the atomics take turns.
  static constexpr int kMinCells = 512;

  // A block's cost grows with its cells, so there must be an entry for every four.
  bool suits(const cuda::DeviceInfo& device) const {
    const int64_t cells = locator.cells, entries = locator.entries;
    const bool is_scalar = (dtype == Dtype::kFloat && row_bytes == 4) ||
                           ((dtype == Dtype::kHalf || dtype == Dtype::kBFloat16) && row_bytes == 2);
    return is_scalar && device.shared_bytes_per_sm > kSharedBytes && kMinCells <= cells &&
           cells <= kMaxBuckets * kCells && max<int64_t>(cells / 4, kCells) <= entries &&
           entries <= INT32_MAX;
  }
};

namespace cuda {
void run(const AddBuckets& job, const Context& context);
}

}  // namespace mmops
