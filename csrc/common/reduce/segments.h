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

// The segment of each entry, or -1 if it has none. A step takes several, most of which need no search.
struct SegmentIds {
  static constexpr int kPerStep = 16;

  Offsets segmentation;
  int32_t* ids;  // aligned to a vector

  int64_t steps() const { return ceil_div(segmentation.entries, kPerStep); }

  MMOPS_HOST_DEVICE void operator()(int64_t step, const Faults&) const {
    constexpr int kPerVec = kVecBytes / sizeof(int32_t), kMostWalked = 4;
    struct alignas(kVecBytes) Vec {
      int32_t ids[kPerVec];
    };
    const Indices& offsets = segmentation.offsets;
    const int64_t entries = segmentation.entries, last = segmentation.segments - 1;
    const Span inside{offsets[0], offsets[last + 1]};
    int64_t m = -1, end = INT64_MIN;  // the segment of the entry before
    // A few steps along the offsets, and failing that a search.
    const auto advance_to = [&](int64_t entry) {
      MMOPS_KEEP_LOOP
      for (int i = 0; i < kMostWalked && entry >= end && 0 <= m && m < last; ++i) end = offsets[++m + 1];
      if (entry >= end && m < last) {
        m = partition_point(m + 1, last, [&](int64_t s) { return offsets[s + 1] <= entry; });
        end = offsets[m + 1];
      }
      return m;
    };

    MMOPS_KEEP_LOOP
    for (int64_t first = step * kPerStep; first < min((step + 1) * kPerStep, entries); first += kPerVec) {
      Vec vec;
      for (int i = 0; i < kPerVec; ++i)
        vec.ids[i] = inside.begin <= first + i && first + i < inside.end ? advance_to(first + i) : -1;
      if (first + kPerVec <= entries) {
        *reinterpret_cast<Vec*>(ids + first) = vec;
      } else {
        for (int i = 0; i < kPerVec; ++i)
          if (first + i < entries) ids[first + i] = vec.ids[i];
      }
    }
  }
};

}  // namespace mmops
