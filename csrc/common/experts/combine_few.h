// `combine` for the few tokens of a decoding step, straight after a grouped product. Only CUDA has this job.
//
// All that counts is the latency. The plan and the weights are read while the product ends, as Note
// [Dependent launch] allows, and the kernel is short: after a read of the experts' matrices, its code is in
// no cache.
#pragma once

#include "common/base/context.h"
#include "common/base/operands.h"

namespace mmops {

struct CombineFew {
  static constexpr int kMostTokens = 256, kMostChoices = 32;

  Indices slot;
  Weights weights;  // may be absent
  const char* rows;
  char* out;  // both contiguous, of 16-bit floats in whole vectors
  int tokens, choices, row_vecs;
  Dtype dtype;
};

namespace cuda {
void run(const CombineFew& job, const Context& context);
}

}  // namespace mmops
