// The row mover's tuning. Figures are shares of copy speed on an H100.
#pragma once

#include "common/base/context.h"

namespace mmops::cuda::move_rows {

constexpr int kThreads = 256;

struct Policy {
  // Up to this size a launch does not fill the device, and should have as many blocks as it can.
  int64_t small_bytes;
  // The L2 that a slab of transposed rows may take: a third of it, as for the reducer, where it was measured.
  int64_t cached_bytes;
  // Shifted rows shorter than this gain 4 points from a second round. Scattered ones lose 10.
  int64_t short_row_bytes = 2 << 10;
  // From this length on, a scatter prefetches its source. That takes rows of 2 KiB from 95% to 97%.
  int64_t min_prefetched_bytes = 1 << 10;
  // Shorter misaligned rows are mostly partial vectors, and move faster in narrow pieces.
  int64_t min_shifted_bytes = 4 * kVecBytes;
};

constexpr Policy policy_for(const DeviceInfo& device) {
  return {(int64_t(32) << 20) * device.sm_count / kH100.sm_count, device.l2_bytes * 16 / 50};
}

static_assert(policy_for(kH100).small_bytes == 32 << 20 && policy_for(kH100).cached_bytes == 16 << 20);

}  // namespace mmops::cuda::move_rows
