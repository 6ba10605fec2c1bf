// Which rows make up which segment in the segment ops.
#pragma once

#include "common/reduce/reduce_rows.h"

namespace mmops {

// Segment m has the entries offsets[m]:offsets[m + 1], and entry e names the row index[e], or e itself.
struct Offsets : SegmentationTraits {
  static constexpr bool kHasMean = true, kHasWeights = true, kHasHeads = true, kMayOverlap = true;

  int64_t segments, entries;
  Indices offsets, index;

  int64_t visits() const { return segments > 0 ? max(segments, entries) : 0; }
  int64_t longest() const { return entries; }
  MMOPS_HOST_DEVICE Segment segment(int64_t m, const Faults& faults) const {
    return {checked_span(offsets[m], offsets[m + 1], entries, faults), m};
  }
  // A binary search, which gives -1 if it meets offsets that are out of order. So either all of a segment's
  // entries find it or none does, and no partial result is missing from a sum.
  MMOPS_HOST_DEVICE int64_t owner(int64_t entry) const {
    Span passed{INT64_MIN, INT64_MAX};
    bool in_order = true;
    const int64_t found = partition_point(0, segments - 1, [&](int64_t m) {
      const int64_t offset = offsets[m + 1];
      in_order &= passed.begin <= offset && offset <= passed.end;
      passed = offset <= entry ? Span{offset, passed.end} : Span{passed.begin, offset};
      return offset <= entry;
    });
    return in_order ? found : -1;
  }
  MMOPS_HOST_DEVICE Index row(int64_t, int64_t entry) const {
    return index ? index.load(entry) : Index::of(entry);
  }
};

// Segment m has the rows groups[b, m, :counts[b, m]] of each buffer b in turn. It owns as many entries as
// its bins could hold, and uses the first of them.
struct Bins : SegmentationTraits {
  int64_t segments, entries, buffers, capacity;
  Indices counts, groups;
  bool skip_empty;  // in place: an empty segment keeps its row untouched

  int64_t visits() const { return max(max(segments, entries), counts.count); }
  MMOPS_HOST_DEVICE int64_t longest() const { return buffers * capacity; }

  MMOPS_HOST_DEVICE Segment segment(int64_t m, const Faults& faults) const {
    int64_t length = 0;
    for (int64_t b = 0; b < buffers; ++b) {
      const int64_t count = counts[b * segments + m];
      if (within(count, capacity + 1))
        length += count;
      else
        faults.report(FaultKind::kBinCount, count, capacity);
    }
    return {{m * longest(), m * longest() + length}, skip_empty && length == 0 ? -1 : m};
  }

  MMOPS_HOST_DEVICE int64_t owner(int64_t entry) const { return entry / longest(); }

  MMOPS_HOST_DEVICE Index row(int64_t m, int64_t entry) const {
    int64_t bin = m, rank = entry - m * longest();
    MMOPS_KEEP_LOOP
    for (int64_t b = 1; b < buffers; ++b, bin += segments) {
      const int64_t count = counts[bin];
      if (!within(count, capacity + 1)) continue;
      if (rank < count) break;
      rank -= count;
    }
    return groups.load(bin * capacity + rank);
  }
};

}  // namespace mmops
