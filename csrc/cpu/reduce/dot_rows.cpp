#include "common/reduce/dot_rows.h"
#include "cpu/base/rows.h"

namespace mmops::cpu {
namespace {

template <class T>
MMOPS_VECTORIZED Accumulator<T> dot(const T* a, const T* b, int64_t columns) {
  using Acc = Accumulator<T>;
  constexpr int kSums = 32;  // independent sums, which the compiler may keep in vectors
  Acc sums[kSums] = {}, sum(0);
  int64_t c = 0;
  for (; c + kSums <= columns; c += kSums)
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] + Acc(a[c + i]) * Acc(b[c + i]);
  if (c > 0)
    for (const Acc part : sums) sum = sum + part;
  for (; c < columns; ++c) sum = sum + Acc(a[c]) * Acc(b[c]);
  return sum;
}

}  // namespace

void run(const RowDots& dots, const Context& context) {
  visit_dtype(dots.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    if constexpr (!std::is_integral_v<T>)  // only derivatives take dot products
      at::parallel_for(0, dots.b_index.count, grain_of(dots.row_bytes), [&](int64_t first, int64_t last) {
        DenseRow<T> a(dots.row_bytes), b(dots.row_bytes);
        for (int64_t e = first; e < last; ++e) {
          const RowDots::Pair pair = dots(e, context.faults);
          reinterpret_cast<Accumulator<T>*>(dots.out)[e] =
              pair.a ? dot(a.read(pair.a), b.read(pair.b), dots.row_bytes / sizeof(T)) : 0;
        }
      });
  });
}

}  // namespace mmops::cpu
