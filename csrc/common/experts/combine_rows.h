// `combine`, straight after a grouped product. Only CUDA has this job.
//
// It differs from the row reducer in two ways. It checks the whole plan, so the rows past the last group need
// not be written. And it is quicker in decoding: it reads the plan and the weights while the product ends, as
// Note [Dependent launch] allows, and its code is short, which counts once the experts' matrices have swept
// the caches.
#pragma once

#include "common/base/context.h"
#include "common/base/pairing.h"

namespace mmops {

struct CombineRows {
  static constexpr int kMostChoices = 32;

  Pairing plan;
  Weights weights;  // may be absent
  const int32_t* last_offset;
  // All three are contiguous, of 16-bit floats in whole aligned vectors. `base` may be null.
  const char *rows, *base;
  char* out;
  int tokens, choices, row_vecs;
  Dtype dtype;
};

namespace cuda {
void run(const CombineRows& job, const Context& context);
}

}  // namespace mmops
