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

// A row of floats that fits, with a block's other needs, in the 48 KB of shared memory that it may take
// unasked.
constexpr int kNormMaxStagedColumns = 11 << 10;

// A LayerNorm computes more for each byte, so idle threads cost it more. It has a choice of two numbers of
// vectors. In forward, five gain 7 points of copy speed on rows of 1,152. In backward, four gain 7 on rows of
// 2,048, but lose 3 if there is a residual.
struct NormVecs {
  int fewer, more;
};

constexpr NormVecs norm_vecs(bool is_backward, bool centres, bool adds) {
  if (centres && is_backward) return {3, adds ? 3 : kNormVecs};
  return {kNormVecs, centres && !adds ? 5 : kNormVecs};
}

constexpr int kLossThreads = 256, kLossVecs = 4;

// The threads of a norm's backward that fit an SM, at 128 registers each. They stay there, and each sums the
// weight's gradient over many rows.
constexpr int kNormResidentThreads = 512;

constexpr int64_t norm_backward_blocks(const DeviceInfo& device, int block_threads) {
  return device.sm_count * max(kNormResidentThreads / block_threads, 1);
}

}  // namespace mmops::cuda::layers
