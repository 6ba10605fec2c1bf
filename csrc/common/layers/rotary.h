// Rotary position embedding.
#pragma once

#include "common/base/context.h"
#include "common/layers/row_space.h"

namespace mmops {

// The first `turned` channels form pairs (a, b), which become (a cos_a - b sin_a, b cos_b + a sin_b). The
// rest are copied. The gradient is the transpose of that: (a cos_a + b sin_b, b cos_b - a sin_a).
struct Rotary {
  enum Operand { kOut, kX, kCos, kSin };

  RowSpace<4> space;
  int64_t turned;
  Dtype dtype;
  bool has_float_tables;  // cos and sin are float32 and x is 16-bit
  bool is_interleaved;    // a pair is two neighbours, not one channel of each half
  bool is_transposed;     // apply the transpose, which is the gradient
};

namespace cpu {
void run(const Rotary& job, const Context& context);
}
namespace cuda {
void run(const Rotary& job, const Context& context);
}

}  // namespace mmops
