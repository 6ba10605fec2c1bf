#include "cpu/engines.h"
#include "cpu/rows.h"

namespace mmops::cpu {
namespace {

template <class T>
MMOPS_VECTORIZED Accumulator<T> dot(const T* a, const T* b, int64_t columns) {
  using Acc = Accumulator<T>;
  constexpr int kLanes = 32;  // independent sums, which the compiler may keep in vectors
  Acc lanes[kLanes] = {}, sum(0);
  int64_t c = 0;
  for (; c + kLanes <= columns; c += kLanes)
    for (int i = 0; i < kLanes; ++i) lanes[i] = lanes[i] + Acc(a[c + i]) * Acc(b[c + i]);
  if (c > 0)
    for (const Acc lane : lanes) sum = sum + lane;
  for (; c < columns; ++c) sum = sum + Acc(a[c]) * Acc(b[c]);
  return sum;
}

}  // namespace

void dot_rows(const RowDots& dots, const Faults& faults) {
  visit_dtype(dots.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    if constexpr (!std::is_integral_v<T>)  // only derivatives take dot products
      at::parallel_for(0, dots.b_index.count, grain_of(dots.row_bytes), [&](int64_t first, int64_t last) {
        DenseRow<T> a(dots.row_bytes), b(dots.row_bytes);
        for (int64_t e = first; e < last; ++e) {
          const RowDots::Pair pair = dots(e, faults);
          reinterpret_cast<Accumulator<T>*>(dots.out)[e] =
              pair.a ? dot(a.read(pair.a), b.read(pair.b), dots.row_bytes / sizeof(T)) : 0;
        }
      });
  });
}

}  // namespace mmops::cpu
