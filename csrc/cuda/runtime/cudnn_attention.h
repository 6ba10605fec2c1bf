// cuDNN's ragged attention, without its headers. It exists if MMOPS_WITH_CUDNN is defined.
#pragma once

#include "common/attention/sequences.h"

namespace mmops {

struct CudnnAttention {
  // The lists of `CheckSequences::Lists::scaled`. Results are contiguous, and in backward so is all else.
  enum Pitch { kQPitch, kKPitch, kVPitch, kOutPitch, kLsePitch };

  // All that a plan is built for. It has only these integers, and is compared as bytes.
  struct Shape {
    int64_t device, is_backward, is_bfloat16, is_causal;
    int64_t window;  // of causal attention, or 0
    int64_t sequences, length, heads, kv_heads, width;
    int64_t pitches[CheckSequences::kMaxPitches];  // between tokens, in elements
    int64_t head_strides[3];                       // of q, k and v
  };

  Shape shape;
  int64_t tokens;
  float scale;
  CheckSequences::Lists lists;  // for a whole number of runs of the plan
  char *q, *k, *v, *out, *lse;
  char *grad, *q_grad, *k_grad, *v_grad;  // in backward
};

namespace cuda {
// Builds the plan if it is new, and warns once if cuDNN has none. Its device must be the current one.
bool has_plan(const CudnnAttention::Shape& shape);
void run(const CudnnAttention& job, const Context& context);
}  // namespace cuda

}  // namespace mmops
