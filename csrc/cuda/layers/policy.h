// The layer kernels' tuning, measured on an H100.
#pragma once

#include "common/base/context.h"

namespace mmops::cuda::layers {

constexpr int kGateThreads = 256, kGateVecs = 2;

// A thread turns one pair of vectors in each of this many heads, and loads their tables once.
// Two heads gain a point of copy speed over four, and three over eight.
constexpr int kRotaryThreads = 128, kRotaryHeads = 2;

// A norm holds its row in registers, up to kNormMaxThreads times kNormVecs vectors.
constexpr int kNormThreads = 128, kNormMaxThreads = 512, kNormVecs = 4;

// In backward, larger blocks leave fewer partial gradients of the weight: 3 points of copy speed on rows of
// 2,048.
constexpr int kNormBackwardThreads = 256;

constexpr int kLossThreads = 256, kLossVecs = 4;

// The threads of a norm's backward that fit an SM, at 128 registers each. They stay there, and each sums the
// weight's gradient over many rows.
constexpr int kNormResidentThreads = 512;

constexpr int64_t norm_backward_blocks(const DeviceInfo& device, int block_threads) {
  return device.sm_count * max(kNormResidentThreads / block_threads, 1);
}

}  // namespace mmops::cuda::layers
