// The row reducer's tuning. Figures are shares of copy speed on an H100.
#pragma once

#include "cuda/primitives/launch.cuh"

namespace mmops::cuda {

// The length of a chunk: see Note [Long segments]. It decides the order of a sum, so it is the same on every
// GPU. It is the least power of two for which a float32 partial result is under 2% of its 16-bit rows.
constexpr int kChunk = 128;

struct ReducePolicy {
  // The L2 that a slab of transposed rows may take. With a third of it, a sum of shuffled rows takes a third
  // of the time that it takes in one launch.
  int64_t cached_bytes;
};

constexpr ReducePolicy reduce_policy_for(const DeviceInfo& device) { return {device.l2_bytes * 16 / 50}; }

static_assert(reduce_policy_for(kH100).cached_bytes == 16 << 20);

namespace reduce_vecs {

// Each phase waits for its slowest warp. Two warps a block gain 3 points over four.
constexpr int kThreads = 64;

// The blocks of a launch that may turn out not to be needed: about twice as many as run at once.
constexpr int kConditionalBlocksPerSm = 32;

// The counts of registers are sm_90's, where a few kernels spill a little: with more, `grouped_scatter_add`
// is 6% slower. Other architectures get enough not to spill.
constexpr int kSpareRegisters = kArchitecture == 90 ? 0 : 24;

// What a thread has in flight: a vector from each of kRows rows. Its registers are capped at what those need.
template <class Accessor_, int kRows_, int kRegisters>
struct Shape {
  using Accessor = Accessor_;
  static constexpr int kRows = kRows_,
                       kBlocksPerSm = resident_blocks(kThreads, kRegisters + kSpareRegisters, kArchitecture);
};

static_assert(resident_blocks(kThreads, 64, 90) == 16 && resident_blocks(kThreads, 80, 86) == 12);

}  // namespace reduce_vecs

}  // namespace mmops::cuda
