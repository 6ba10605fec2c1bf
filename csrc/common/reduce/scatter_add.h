// Adding narrow rows to the cells that indices name.
#pragma once

#include "common/base/context.h"
#include "common/base/locator.h"

namespace mmops {

// x[cell of e] += values[e], element by element, with no sort: by atomics on CUDA, and in order on the CPU.
struct ScatterAdd {
  // A 16-bit sum would stop growing once its terms round away, and CUDA has no atomics for the rest.
  static constexpr bool supports(Dtype dtype) {
    return dtype == Dtype::kFloat || dtype == Dtype::kDouble || dtype == Dtype::kInt32 ||
           dtype == Dtype::kInt64;
  }

  template <class F>
  auto visit(F f) const {
    if (dtype == Dtype::kFloat) return f(Type<float>{});
    if (dtype == Dtype::kDouble) return f(Type<double>{});
    return dtype == Dtype::kInt32 ? f(Type<unsigned>{}) : f(Type<unsigned long long>{});
  }

  Dtype dtype;
  int64_t row_bytes;
  Rows x, values;
  Locator<> locator;
};

namespace cpu {
void run(const ScatterAdd& job, const Context& context);
}
namespace cuda {
void run(const ScatterAdd& job, const Context& context);
}

}  // namespace mmops
