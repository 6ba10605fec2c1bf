// What the row reducer asks of an op, and the arithmetic that both devices share.
//
// A segmentation cuts a range of entries into segments, and names a row for each entry:
//
//   int64_t segments, entries;
//   int64_t visits() const;                                  // a bound on the work, in rows
//   int64_t longest() const;                                 // a bound on any segment's length
//   Segment segment(int64_t m, const Faults&) const;
//   int64_t owner(int64_t entry) const;                      // the only segment that may hold it, or -1
//   Index row(int64_t m, int64_t entry) const;               // or int64_t; the reducer checks it
//
// Note [Long segments]
// The entries are also cut into chunks of a fixed length. A segment no longer than a chunk is reduced whole
// by one worker. A longer one holds the first entry of at least one chunk. Each such chunk reduces its piece
// of the segment, the first of them also what comes before it, and a second pass adds up the partial results
// in a fixed order. That is balanced for any skew, needs no look at the data from the host, and always gives
// the same bits.
#pragma once

#include <limits>

#include "common/faults.h"
#include "common/operands.h"

namespace mmops {

struct Segment {
  Span span;
  int64_t target = -1;  // the row of the output; negative: write nothing
};

// Segmentations derive from this, and override what they need.
struct SegmentationTraits {
  static constexpr bool kNegativeIsPadding = false;
  static constexpr bool kOnlySums = true;
  static constexpr bool kMayOverlap = false;  // if they are faulty
  static constexpr bool kAreRuns = false;     // if so, it has `around` in place of `owner`: see `Runs`
  static constexpr bool kIsTuned = true;      // worth the build time of wide CUDA kernels
  static constexpr FaultKind kRowFault = FaultKind::kIndex;
};

// Whether what a segmentation names is a row: neither padding nor a fault.
template <class Segmentation>
MMOPS_HOST_DEVICE bool names_row(int64_t row, const Rows& rows, const Faults& faults) {
  return !(Segmentation::kNegativeIsPadding && row < 0) &&
         faults.check(Segmentation::kRowFault, row, rows.count);
}

// Token t sums the rows slot[t, :].
struct Choices : SegmentationTraits {
  static constexpr bool kNegativeIsPadding = true;
  static constexpr FaultKind kRowFault = FaultKind::kSlot;

  int64_t segments, entries, per_token;
  Indices slot;
  bool skip_padding;  // with one choice, in place: a token that is padding keeps its row untouched

  int64_t visits() const { return greater(segments, entries); }
  int64_t longest() const { return per_token; }
  MMOPS_HOST_DEVICE Segment segment(int64_t t, const Faults&) const {
    if (skip_padding && slot[t] < 0) return {};
    return {{t * per_token, (t + 1) * per_token}, t};
  }
  MMOPS_HOST_DEVICE int64_t owner(int64_t entry) const { return entry / per_token; }
  MMOPS_HOST_DEVICE Index row(int64_t, int64_t entry) const { return slot.load(entry); }
};

enum class ReduceKind : uint8_t {
  kSum,  // base + the sum of weight * row
  kMean,
  kMax,
  kMin,
  // The derivatives of max and min. An element of a row ties if rivals[row] equals own[target] there.
  kTieSum,    // the sum of the elements that tie
  kTieShare,  // base over the number that tie
};

struct Reduction {
  ReduceKind kind;
  Dtype dtype;
  int64_t row_bytes;
  Rows rows, out;
  Rows base;  // optional, and may be `out`
  Weights weights;
  Rows rivals, own;

  Access access() const {
    return rows.access() | out.access() | base.access() | rivals.access() | own.access();
  }

  // The bytes that partial results may take. It binds only when a few rows are read many times.
  int64_t scratch_budget() const { return greater<int64_t>(rows.count * row_bytes / 25, 8 << 20); }
};

// A reducer folds the terms of one element with `merge`, and `finish`es the result.
template <class T>
struct Sum {
  using Element = T;
  using Acc = Accumulator<T>;
  static constexpr bool kComparesRows = false;

  ReduceKind kind;

  MMOPS_HOST_DEVICE Acc identity() const { return Acc(0); }
  MMOPS_HOST_DEVICE Acc merge(Acc a, Acc b) const { return add(a, b); }
  MMOPS_HOST_DEVICE Acc finish(Acc sum, Acc base, int64_t length) const {
    if constexpr (!std::is_integral_v<T>)
      if (kind == ReduceKind::kMean && length > 0) return sum / length;
    return add(base, sum);
  }
};

template <class T>
struct Extreme {
  using Element = T;
  using Acc = Accumulator<T>;
  using Limits = std::numeric_limits<Acc>;
  static constexpr bool kComparesRows = false;
  static constexpr Acc kTop = Limits::has_infinity ? Limits::infinity() : Limits::max();
  static constexpr Acc kBottom = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();

  ReduceKind kind;

  MMOPS_HOST_DEVICE Acc identity() const { return kind == ReduceKind::kMax ? Acc(kBottom) : Acc(kTop); }
  MMOPS_HOST_DEVICE Acc merge(Acc a, Acc b) const {
    return (kind == ReduceKind::kMax ? b > a : b < a) || b != b ? b : a;
  }
  MMOPS_HOST_DEVICE Acc finish(Acc extreme, Acc, int64_t length) const { return length > 0 ? extreme : 0; }
};

template <class T>
struct Ties : Sum<T> {
  using Acc = Accumulator<T>;
  static constexpr bool kComparesRows = true;

  // NaN ties with NaN: it is what a maximum over it returns.
  MMOPS_HOST_DEVICE Acc term(Acc value, Acc rival, Acc own) const {
    if (rival != own && (rival == rival || own == own)) return 0;
    return this->kind == ReduceKind::kTieShare ? 1 : value;
  }
  MMOPS_HOST_DEVICE Acc finish(Acc sum, Acc base, int64_t) const {
    return this->kind == ReduceKind::kTieShare && sum != 0 ? base / sum : sum;
  }
};

// Calls `f` with the reducer for `kind`. The ops have refused the kinds that T does not support.
template <class T, class Segmentation, class F>
auto visit_reducer(ReduceKind kind, F f) {
  if constexpr (!Segmentation::kOnlySums && !kIsComplex<T> && !std::is_same_v<T, bool>) {
    if (kind == ReduceKind::kMax || kind == ReduceKind::kMin) return f(Extreme<T>{kind});
    if constexpr (kIsReal<T>)
      if (kind == ReduceKind::kTieSum || kind == ReduceKind::kTieShare) return f(Ties<T>{{kind}});
  }
  return f(Sum<std::conditional_t<std::is_same_v<T, int8_t>, uint8_t, T>>{kind});  // they wrap alike
}

// See Note [Long segments].
struct Chunks {
  // The entries of a long segment that one chunk reduces.
  struct Piece {
    int64_t owner = -1;
    Segment segment;
    Span span;
  };

  int64_t length, count;

  // There are none if no segment can be long.
  template <class Segmentation>
  static Chunks of(const Segmentation& segmentation, int64_t length) {
    return {length, segmentation.longest() > length ? ceil_div(segmentation.entries, length) : 0};
  }

  template <class Segmentation>
  MMOPS_HOST_DEVICE Piece piece(const Segmentation& segmentation, int64_t chunk, const Faults& faults) const {
    const int64_t first = chunk * length;
    int64_t owner = 0;
    Segment segment;
    if constexpr (Segmentation::kAreRuns) {
      segment = segmentation.around(first, length);
    } else {
      owner = segmentation.owner(first);
      if (Segmentation::kMayOverlap && owner < 0) return {};
      segment = segmentation.segment(owner, faults);
    }
    const auto [begin, end] = segment.span;
    if (end - begin <= length || first < begin || first >= end) return {};
    return {owner, segment, part_of(segment.span, chunk)};
  }

  // The entries of a long segment that one of its chunks reduces.
  MMOPS_HOST_DEVICE Span part_of(Span span, int64_t chunk) const {
    const int64_t first = chunk * length;
    return {first - span.begin < length ? span.begin : first, lesser(first + length, span.end)};
  }

  // All of segment m, unless that is left to its chunks. One that they cannot find counts as empty.
  template <class Segmentation>
  MMOPS_HOST_DEVICE Piece whole(const Segmentation& segmentation, int64_t m, const Faults& faults) const {
    const Segment segment = segmentation.segment(m, faults);
    if (segment.span.size() <= length) return {m, segment, segment.span};
    if constexpr (Segmentation::kMayOverlap)
      if (segmentation.owner(segment.span.begin) != m) return {m, {{}, segment.target}};
    return {};
  }

  // The chunks that hold a long segment's partial results.
  MMOPS_HOST_DEVICE Span of_segment(Span span) const {
    return {ceil_div(span.begin, length), ceil_div(span.end, length)};
  }
};

// out[e] = the dot product of a[a_index[e]] and b[b_index[e]], or zero if either index is negative: the
// gradient of a weight. Without `a_index`, each row of `a` serves `per_row` consecutive entries.
struct RowDots {
  Dtype dtype;
  int64_t row_bytes;
  Rows a, b;
  Indices a_index, b_index;
  Divisor per_row;
  char* out;  // contiguous accumulators

  struct Pair {
    Row a, b;
  };

  MMOPS_HOST_DEVICE Pair operator()(int64_t e, const Faults& faults) const {
    const int64_t i = a_index ? a_index[e] : per_row.quotient(e), j = b_index[e];
    if (i < 0 || j < 0 || !faults.check(FaultKind::kIndex, i, a.count) ||
        !faults.check(FaultKind::kIndex, j, b.count))
      return {};
    return {a[i], b[j]};
  }
};

}  // namespace mmops
