// The strided copy's tuning. Tile sizes, which the CPU shares, are in common/copy/tile_plan.cpp.
#pragma once

#include "common/base/context.h"

namespace mmops::cuda::strided_tiles {

struct Policy {
  int shared_bytes_per_sm;
  // The tiles that one SM works on at a time. On an H100, 57 float32 transposes average 93.9% of copy speed
  // with this much, and 92.9% with all that fit.
  int resident_bytes = 64 << 10;
};

constexpr Policy policy_for(const DeviceInfo& device) { return {device.shared_bytes_per_sm}; }

}  // namespace mmops::cuda::strided_tiles
