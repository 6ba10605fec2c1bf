// The row reducer: folds segments of rows into one row each.
//
// A segmentation cuts a range of entries into segments, and names a row for each entry:
//
//   int64_t segments, entries;
//   int64_t visits() const;                                  // a bound on the work, in rows
//   int64_t longest() const;                                 // a bound on any segment's length
//   Segment segment(int64_t m, const Faults&) const;
//   int64_t owner(int64_t entry) const;                      // the only segment that may hold it, or -1
//   Index row(int64_t m, int64_t entry) const;               // or int64_t; the engine checks it
//
// A reducer, from reducers.h, folds each column of a segment's rows into one value.
#pragma once

#include <stdexcept>

#include "common/base/context.h"
#include "common/base/operands.h"
#include "common/reduce/reducers.h"

namespace mmops {

struct Segment {
  Span span;
  int64_t target = -1;  // the row of the output; negative: write nothing
};

// Segmentations derive from this, and override what they need.
struct SegmentationTraits {
  static constexpr bool kNegativeIsPadding = false;
  static constexpr bool kHasMean = false;
  static constexpr bool kHasWeights = false;
  static constexpr bool kHasHeads = false;
  static constexpr bool kMayOverlap = false;   // faulty input can make its segments overlap
  static constexpr bool kAreRuns = false;      // it has `around` in place of `owner`: see `Runs`
  static constexpr bool kIsVectorized = true;  // worth the build time of vectorized CUDA kernels
  static constexpr FaultKind kRowFault = FaultKind::kIndex;

  // Kernels are built only for the element types that its ops let through.
  template <class T>
  static constexpr bool kTakes = !std::is_same_v<T, bool>;
};

// Whether `row` is a valid row number. Padding is not, and any other value out of range is also a fault.
template <class Segmentation>
MMOPS_HOST_DEVICE bool names_row(int64_t row, const Rows& rows, const Faults& faults) {
  return !(Segmentation::kNegativeIsPadding && row < 0) &&
         faults.check(Segmentation::kRowFault, row, rows.count);
}

// The operands of a reduction: out[target] is the fold of its segment of `rows`, finished with base[target].
struct Reduction {
  ReduceKind kind;
  Dtype dtype;
  int64_t row_bytes;
  Rows rows, out;
  Rows base;  // optional, and may be `out`
  Weights weights;
  Rows rivals, own;   // for `Ties`, which compares rivals[row] with own[target]
  int64_t heads = 1;  // equal parts of a row, each of which has its own weight
  Condition only_if;

  MMOPS_HOST_DEVICE int64_t head_bytes() const { return row_bytes / heads; }

  Access access() const {
    return rows.access() | out.access() | base.access() | rivals.access() | own.access();
  }

  // Unweighted sums treat complex numbers as pairs of reals. Sums of int8 run as uint8, which wraps alike.
  Dtype element_dtype() const {
    if (dtype == Dtype::kInt8 && kind == ReduceKind::kSum) return Dtype::kUInt8;
    if (dtype == Dtype::kComplexFloat && !weights) return Dtype::kFloat;
    return dtype == Dtype::kComplexDouble && !weights ? Dtype::kDouble : dtype;
  }

  // The bytes that partial results may take: 4% of the rows, or 8 MiB. They would take more only if a few
  // rows are read many times.
  int64_t scratch_budget() const { return max<int64_t>(rows.count * row_bytes / 25, 8 << 20); }
};

template <class Segmentation, template <class> class Reducer = Sum>
struct ReduceRows {
  const Segmentation& segmentation;
  const Reduction& reduction;

  // Calls `f` with the reducer for the rows' dtype. Each device brings its own 16-bit floats.
  template <class Half, class BFloat16, class F>
  void visit_reducer(F f) const {
    visit_dtype<Half, BFloat16>(reduction.element_dtype(), [&](auto type) {
      using T = typename decltype(type)::type;
      if constexpr (Reducer<T>::kIsDefined && Segmentation::template kTakes<T> &&
                    (Segmentation::kHasWeights || !kIsComplex<T>))
        f(Reducer<T>{reduction.kind});
      else
        throw std::logic_error("mmops: an op let through a dtype that its reducer does not take");
    });
  }
};

namespace cpu {
template <class Segmentation, template <class> class Reducer>
void run(const ReduceRows<Segmentation, Reducer>& job, const Context& context);
}
namespace cuda {
template <class Segmentation, template <class> class Reducer>
void run(const ReduceRows<Segmentation, Reducer>& job, const Context& context);
}

}  // namespace mmops
