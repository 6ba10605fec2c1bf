// The sort's tuning, measured on an H100.
#pragma once

#include "common/base/context.h"

namespace mmops::cuda::sort_pass {

struct Policy {
  // About how many tiles run at once: two for each SM. Spreading a short sort over that many takes a plan of
  // 200,000 keys from 16 µs to 10.5.
  int resident_tiles;
};

constexpr Policy policy_for(const DeviceInfo& device) { return {max(2 * device.sm_count / 32 * 32, 32)}; }

static_assert(policy_for(kH100).resident_tiles == 256);

}  // namespace mmops::cuda::sort_pass
