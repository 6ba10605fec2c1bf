// Running our own grouped products on tensors. See Note [Grouped products].
#pragma once

#include "common/experts/grouped_gemm.h"
#include "ops/core/registry.h"

namespace mmops {

// Whether torch has a grouped kernel for this device, dtype and number of groups. Otherwise its `grouped_mm`
// loops on the host, or refuses.
bool has_torch_kernel(const Backend& backend, at::ScalarType dtype, int64_t groups);

// Zeroes the contiguous rows past the last group. `ends` is int32 and contiguous, and the last one counts.
void zero_unused_rows(const Backend& backend, In rows, In ends);

// The products over one plan. Whatever a kernel cannot read where it lies is copied first.
class Gemms {
 public:
  // Whether our kernels serve that many rows, and matrices with these two sides.
  static bool serve(const Backend& backend, at::ScalarType dtype, int64_t rows, int64_t groups, int64_t side,
                    int64_t other_side);

  // `source` is needed only for `gathered`.
  Gemms(const Backend& backend, In offsets, int64_t rows, In source = {}, int64_t choices = 1);

  // Rows, as they are or by the plan. They keep their tensor alive.
  struct Rows {
    Tensor tensor;
    bool is_gathered;
  };
  static Rows packed(In rows);
  static Rows gathered(In tokens);

  // [N, K] by [G, K, kParts * n]. For `is_second`, see `GroupedGemm`.
  template <class Epilogue>
  void product(const Rows& rows, In matrices, const Epilogue& epilogue, bool is_second = false) const;
  // Into a dense [G, K, M], which may be transposed.
  void outer(const Rows& a, const Rows& b, In out) const;

  const Tensor& offsets() const { return offsets_; }

 private:
  const Backend& backend_;
  Tensor offsets_, source_;
  Groups groups_;
};

}  // namespace mmops
