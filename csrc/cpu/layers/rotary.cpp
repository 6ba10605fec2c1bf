#include "common/layers/rotary.h"

#include <utility>

#include "cpu/layers/arithmetic.h"

namespace mmops::cpu {
namespace {

// Pair i is channels i * kStep and i * kStep + `apart`.
template <int kStep, class Real>
MMOPS_VECTORIZED void turn(const Real* x, const Real* cos, const Real* sin, Real* __restrict out,
                           int64_t pairs, bool is_transposed) {
  const int64_t apart = kStep == 2 ? 1 : pairs;
  const Real *sin_a = sin + (is_transposed ? apart : 0), *sin_b = sin + (is_transposed ? 0 : apart);
  const Real sign = is_transposed ? 1 : -1;
#pragma GCC ivdep
  for (int64_t a = 0; a < pairs * kStep; a += kStep) {
    out[a] = x[a] * cos[a] + sign * x[a + apart] * sin_a[a];
    out[a + apart] = x[a + apart] * cos[a + apart] - sign * x[a] * sin_b[a];
  }
}

template <class T, class Table>
void run_rotary(const Rotary& job) {
  using Acc = Accumulator<T>;
  const RowSpace<4>& space = job.space;
  const int64_t turned = job.turned, *strides = space.column_strides;
  at::parallel_for(0, space.rows, grain_of(space.columns * sizeof(T)), [&](int64_t first, int64_t last) {
    const Scratch<Acc> buffer(4 * turned);
    Acc *x = buffer.get(), *cos = x + turned, *sin = cos + turned, *out = sin + turned;
    const char *held_cos = nullptr, *held_sin = nullptr;  // heads share their tables
    for (int64_t r = first; r < last; ++r) {
      const auto starts = space[r];
      const auto [to, from, cos_row, sin_row] = starts.of;
      if (std::exchange(held_cos, cos_row) != cos_row)
        widen<Table>(cos_row, strides[Rotary::kCos], turned, cos);
      if (std::exchange(held_sin, sin_row) != sin_row)
        widen<Table>(sin_row, strides[Rotary::kSin], turned, sin);
      widen<T>(from, strides[Rotary::kX], turned, x);
      (job.is_interleaved ? turn<2, Acc> : turn<1, Acc>)(x, cos, sin, out, turned / 2, job.is_transposed);
      narrow<T>(out, turned, to, strides[Rotary::kOut]);
      for (int64_t c = turned; c < space.columns; ++c)
        std::memcpy(to + c * strides[Rotary::kOut], from + c * strides[Rotary::kX], sizeof(T));
    }
  });
}

}  // namespace

void run(const Rotary& job, const Context&) {
  visit_float(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    job.has_float_tables ? run_rotary<T, Accumulator<T>>(job) : run_rotary<T, T>(job);
  });
}

}  // namespace mmops::cpu
