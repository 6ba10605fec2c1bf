// Matrix products by group, of 16-bit floats on tensor cores. Only CUDA has this job.
//
// Note [Grouped products]
// out[m, n] = sum over k of a[m, k] * b[n, k], where one of the axes runs over a group's packed rows:
//
//   rows    m does. `a` holds the rows, and `b` a matrix for each group. Rows outside every group are left.
//   outer   k does. Both hold rows, and each group has a result of its own: the gradient of its matrix.
//
// An operand that holds rows may be gathered from the tokens as it is loaded. The sums are rounded, as a
// product's result would be, and handed to an epilogue, which stores what it makes of them.
#pragma once

#include "common/base/context.h"
#include "common/base/scalars.h"
#include "common/layers/activations.h"

namespace mmops {

// A plan. Kernels report what is wrong with it, and stay in bounds.
struct Groups {
  const int32_t* offsets;
  int count, rows;
  const int32_t* source = nullptr;  // only if an operand is gathered
  FastDivmod choices = 1;

  // Of an entry of `source`; -1 if that is out of range.
  MMOPS_HOST_DEVICE int token(int key) const {
    return unsigned(key) < unsigned(rows) ? int(choices.div(key)) : -1;
  }
};

// A matrix, or one for each group, whose rows are whole aligned vectors. Pitches are in bytes.
struct Operand {
  const char* data;
  int64_t group_pitch;
  int pitch, rows, columns;
  bool is_k_major;           // k runs along its rows, rather than down its columns
  bool is_gathered = false;  // packed row r is its row source[r] / choices

  MMOPS_HOST_DEVICE const char* row(int group, int i) const {
    return data + group * group_pitch + int64_t(i) * pitch;
  }
};

// The epilogues. One with two parts is given columns c and n + c of a product of 2 * n. All that they point
// to is contiguous.

// The gates that models' experts have. Others would only lengthen the build.
constexpr bool has_epilogue(Activation kind) {
  return kind == Activation::kSilu || kind == Activation::kGeluTanh;
}

template <class F>
MMOPS_HOST_DEVICE void visit_epilogue(Activation kind, F f) {
  kind == Activation::kSilu ? f(std::integral_constant<Activation, Activation::kSilu>{})
                            : f(std::integral_constant<Activation, Activation::kGeluTanh>{});
}

struct StoreProduct {
  static constexpr int kParts = 1;

  char* out;  // [rows, n], or [groups, m, n]
};

struct GateProduct {
  static constexpr int kParts = 2;

  Activation activation;
  char* gated;    // [rows, n]
  char* product;  // [rows, 2 * n], or null
};

// The product is the gradient of the gate's result, before the router's weight.
struct GateProductBackward {
  static constexpr int kParts = 1;
  static constexpr int kDotColumns = 64;

  Activation activation;
  const char* product;    // [rows, 2 * n], as `GateProduct` kept it
  const float* weights;   // by key, or null for 1
  const float* divisors;  // in float16, by token, or null for 1. See Note [The range of float16].
  // Each result may be null.
  char* product_grad;  // [rows, 2 * n], weighted
  char* gated;         // [rows, n], weighted
  float* dots;         // [keys, ceil(n / kDotColumns)]: the terms of each weight's gradient
};

template <class Epilogue>
struct GroupedGemm {
  Groups groups;
  Operand a, b;
  int n;
  Dtype dtype;
  Epilogue epilogue;
  bool is_portable = false;  // even where there is a faster kernel
  // It comes straight after another over the same plan, and `b` is older than that. See Note [Dependent
  // launch].
  bool is_second = false;

  MMOPS_HOST_DEVICE bool is_outer() const { return !a.is_k_major; }
};

namespace cuda {
template <class Epilogue>
void run(const GroupedGemm<Epilogue>& job, const Context& context);
}

}  // namespace mmops
