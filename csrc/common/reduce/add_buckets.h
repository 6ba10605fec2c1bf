// Adding many scalars to their cells reproducibly, without a full sort. Only CUDA has this job.
//
// Note [Buckets]
// The entries are sorted only into buckets of neighbouring cells, and a block adds up a bucket in shared
// memory, with atomics. It first finds each cell's largest term, and then adds in fixed point, with 46 bits
// below that term's top. Integer sums do not depend on their order. A bucket with very many entries is a long
// segment, whose row is all its cells: see Note [Long segments].
#pragma once

#include "common/sort/sort_pass.h"

namespace mmops {

struct AddBuckets {
  static constexpr int kCellBits = 13;  // of a cell's place in its bucket
  static constexpr int kSharedBytes = 12 << kCellBits;
  static constexpr uint32_t kNoCell = UINT32_MAX;

  // A block's cost grows with its cells, so there must be an entry for every four. Fewer cells than a sort
  // has bins are sorted in one pass anyway, and would make the atomics take turns.
  static constexpr bool serves(const cuda::DeviceInfo& device, Dtype dtype, int64_t entries, int64_t cells) {
    const bool is_float = dtype == Dtype::kFloat || dtype == Dtype::kHalf || dtype == Dtype::kBFloat16;
    const bool is_dense = max<int64_t>(cells, 4 << kCellBits) / 4 <= entries;
    return is_float && is_dense && kMaxBins <= cells && max(cells, entries) <= INT32_MAX &&
           device.shared_bytes_per_sm > kSharedBytes;
  }

  Dtype dtype;
  Rows x;                   // of one element each
  const uint64_t* entries;  // a cell in the high half, and the bits of a value in the low
  int64_t count;

  MMOPS_HOST_DEVICE int64_t buckets() const { return ceil_div(x.count, 1 << kCellBits); }
};

namespace cuda {
void run(const AddBuckets& job, const Context& context);
}

}  // namespace mmops
