// Reading and writing rows of any strides on the CPU.
#pragma once

#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstring>

#include "common/base/operands.h"
#include "cpu/base/scratch.h"

// Compiles a loop for AVX2 as well, to be chosen when the library loads. Clang cannot clone templates.
#if defined(__x86_64__) && !defined(__clang__)
#define MMOPS_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define MMOPS_VECTORIZED
#endif

// And with fused multiply-adds, and for AVX-512, for a loop that its arithmetic bounds.
#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define MMOPS_WIDELY_VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define MMOPS_WIDELY_VECTORIZED MMOPS_VECTORIZED
#endif

namespace mmops::cpu {

// The least work that is worth waking a thread for.
constexpr int64_t kGrainBytes = 32 << 10;

inline int64_t grain_of(int64_t item_bytes) { return ceil_div(kGrainBytes, item_bytes + 16); }

template <class F>
auto visit_dtype(Dtype dtype, F f) {
  return mmops::visit_dtype<c10::Half, c10::BFloat16>(dtype, f);
}

template <class F>
void visit_float(Dtype dtype, F f) {
  mmops::visit_float<c10::Half, c10::BFloat16>(dtype, f);
}

constexpr int64_t kLineBytes = 64;

// Copies a contiguous row, and meanwhile fetches the lines of `next`, the row to be written after it. The
// rows may overlap, which leaves unspecified values.
void copy_lines(char* to, const char* from, int64_t bytes, const char* next);

// Copies bytes [begin, end) of a row, or zeroes them if there is no `from`. The rows may overlap, which
// leaves unspecified values.
void copy_row(Row from, Row to, int64_t begin, int64_t end);

// Lets arithmetic see any row as a plain array. A strided one passes through a buffer.
template <class T>
class DenseRow {
 public:
  explicit DenseRow(int64_t bytes) : bytes_(bytes), axes_(Axes::of_bytes(bytes)) {}

  const T* read(Row row) {
    if (row.axes->rank <= 1) return reinterpret_cast<const T*>(row.data);
    copy_row(row, buffer(), 0, bytes_);
    return elements_.get();
  }

  // Calls `fill(T*)`, and leaves what it wrote in `row`.
  template <class F>
  void write(Row row, F fill) {
    if (row.axes->rank <= 1) return fill(reinterpret_cast<T*>(row.data));
    const Row dense = buffer();
    fill(elements_.get());
    copy_row(dense, row, 0, bytes_);
  }

 private:
  Row buffer() {
    if (!elements_.get()) elements_ = Scratch<T>(bytes_ / sizeof(T));
    return {reinterpret_cast<char*>(elements_.get()), &axes_};
  }

  int64_t bytes_;
  Axes axes_;
  Scratch<T> elements_;
};

}  // namespace mmops::cpu
