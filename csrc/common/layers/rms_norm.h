// Root-mean-square normalization of each row.
#pragma once

#include "common/base/context.h"
#include "common/layers/row_space.h"

namespace mmops {

// A row is multiplied by `offset + weight`. Without a weight it is multiplied by 1.
struct NormFactors {
  const char* weight;
  int64_t stride;   // in bytes
  bool is_float32;  // the weight is float32 and the rows are 16-bit
  double offset;

  template <class T>
  MMOPS_HOST_DEVICE Accumulator<T> get(int64_t column) const {
    using Acc = Accumulator<T>;
    if (!weight) return 1;
    const char* address = weight + column * stride;
    return Acc(offset) + (is_float32 ? Acc(*reinterpret_cast<const float*>(address))
                                     : Acc(*reinterpret_cast<const T*>(address)));
  }

  // Stores an element of the weight's gradient, which is contiguous.
  template <class T>
  MMOPS_HOST_DEVICE void store_gradient(char* gradient, int64_t column, Accumulator<T> value) const {
    if (is_float32)
      reinterpret_cast<float*>(gradient)[column] = value;
    else
      reinterpret_cast<T*>(gradient)[column] = T(value);
  }
};

// out = x * r * factor, where r = 1 / sqrt(mean(x^2) + eps).
struct RmsNorm {
  enum Operand { kOut, kX };

  RowSpace<2> space;
  Dtype dtype;
  NormFactors factors;
  double eps;
};

// With h = grad * factor: x_grad = r * (h - x * r^2 * mean(h * x)), and weight_grad sums grad * x * r over
// the rows. r is recomputed rather than saved, since x is read anyway.
struct RmsNormBackward {
  enum Operand { kXGrad, kX, kGrad };

  RowSpace<3> space;
  Dtype dtype;
  NormFactors factors;
  double eps;
  char* weight_grad;  // optional
};

namespace cpu {
void run(const RmsNorm& job, const Context& context);
void run(const RmsNormBackward& job, const Context& context);
}  // namespace cpu
namespace cuda {
void run(const RmsNorm& job, const Context& context);
void run(const RmsNormBackward& job, const Context& context);
}  // namespace cuda

}  // namespace mmops
