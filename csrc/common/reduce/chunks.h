// How the row reducer shares out segments of any length.
//
// Note [Long segments]
// The entries are also cut into chunks of a fixed length. A segment no longer than a chunk is reduced whole
// by one worker. A longer one holds the first entry of at least one chunk. Each such chunk reduces its piece
// of the segment, the first of them also what comes before it, and a second pass adds up the partial results
// in a fixed order. That is balanced for any skew, needs no look at the data from the host, and always gives
// the same bits.
#pragma once

#include "common/reduce/reduce_rows.h"

namespace mmops {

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
    return {first - span.begin < length ? span.begin : first, min(first + length, span.end)};
  }

  // All of segment m if it is short, and nothing if it is long. A long one that `owner` does not find,
  // because offsets near it are faulty, gets no partial results, and so counts as empty here.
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

}  // namespace mmops
