// Normalization of each row. An RMSNorm scales it to a mean square of 1. A LayerNorm centres it first.
#pragma once

#include "common/base/context.h"
#include "common/layers/row_space.h"

namespace mmops {

// A weight or a bias, which may be absent.
struct NormParameter {
  const char* data;
  int64_t stride;   // in bytes
  bool is_float32;  // it is float32 and the rows are 16-bit
  double offset;    // added to each element, and all there is of an absent one

  template <class T>
  MMOPS_HOST_DEVICE Accumulator<T> get(int64_t column) const {
    using Acc = Accumulator<T>;
    if (!data) return offset;
    const char* address = data + column * stride;
    return Acc(offset) + (is_float32 ? Acc(*reinterpret_cast<const float*>(address))
                                     : Acc(*reinterpret_cast<const T*>(address)));
  }
};

// Its gradient, which is contiguous.
struct NormParameterGrad {
  char* data;  // null if it is not wanted
  bool is_float32;

  template <class T>
  MMOPS_HOST_DEVICE void store(int64_t column, Accumulator<T> value) const {
    if (is_float32)
      reinterpret_cast<float*>(data)[column] = value;
    else
      reinterpret_cast<T*>(data)[column] = T(value);
  }
};

// normal = c * r, where c is x, less its mean if the norm centres, and r = 1 / sqrt(mean(c^2) + eps).
//
// Note [Centring twice]
// A mean that is far from zero is rounded more coarsely than the differences from it. So the mean of those
// differences is taken off as well: always on the CPU, and on CUDA where it matters. A constant row then
// gives zeros, whatever its value.
struct NormFormula {
  Dtype dtype;
  bool centres;
  NormParameter weight;
  double eps;
};

// out = normal * weight + bias. With a residual, sum = x + residual is rounded, stored and normalized.
struct Norm : NormFormula {
  enum Operand { kOut, kX, kResidual, kSum };

  RowSpace<4> space;
  // Only if it centres. A shift is added to the sum that is stored, but not to the one that is normalized.
  NormParameter bias, shift;

  bool adds() const { return space.first.of[kResidual]; }
};

// With h = grad * weight, less its mean if the norm centres:
//   x_grad = r * (h - normal * mean(h * normal)) + sum_grad
// The weight's gradient sums grad * normal over the rows, and the bias's sums grad. The statistics are
// recomputed rather than saved, since x is read anyway. After a residual, x is the sum.
struct NormBackward : NormFormula {
  enum Operand { kXGrad, kX, kGrad, kSumGrad };
  enum Parameter { kWeight, kBias };

  RowSpace<4> space;
  NormParameterGrad parameter_grads[2];

  bool adds() const { return space.first.of[kSumGrad]; }
  // How many of the parameters get sums over the rows.
  int summed() const {
    return parameter_grads[kWeight].data || parameter_grads[kBias].data ? 1 + centres : 0;
  }
};

namespace cpu {
void run(const Norm& job, const Context& context);
void run(const NormBackward& job, const Context& context);
}  // namespace cpu
namespace cuda {
void run(const Norm& job, const Context& context);
void run(const NormBackward& job, const Context& context);
}  // namespace cuda

}  // namespace mmops
