// The segments of a scatter that adds: index_put with accumulate, and the gradient of a gather.
#pragma once

#include "common/reduce/reduce_rows.h"
#include "common/sort/sort_pass.h"

namespace mmops {

// The runs of equal keys in sorted entries. Segment m is the run that starts at entry m, if one does, so the
// work follows the number of entries, however many cells there are.
struct Runs : SegmentationTraits {
  static constexpr bool kAreRuns = true;
  template <class T>
  static constexpr bool kTakes = true;

  int64_t segments, entries, cells;
  const uint64_t* sorted;
  EntryFormat format;
  bool carries_values;  // each entry holds its value in its low bytes, and is the row to add
  bool skips_singles;   // a run of one entry has been dealt with

  int64_t visits() const { return entries; }
  int64_t longest() const { return entries; }

  MMOPS_HOST_DEVICE int64_t key(int64_t entry) const { return format.key(sorted[entry]); }

  // How many of the `most` entries after `entry`, or before it, are in its run. A galloping search, with
  // several probes in flight: the step grows until a probe lands outside the run, and then shrinks.
  MMOPS_HOST_DEVICE int reach(int64_t entry, int direction, int most) const {
    constexpr int kWays = 8;
    const int64_t cell = key(entry);
    int known = 0;
    bool grows = true;
    MMOPS_KEEP_LOOP
    for (int64_t step = 1; step > 0 && known < most; step = grows ? step * kWays : step / kWays) {
      int inside = 0;
      for (int i = 1; i < kWays; ++i)
        inside += key(entry + direction * min<int64_t>(known + i * step, most)) == cell;
      known = min<int64_t>(known + inside * step, most);
      grows &= inside == kWays - 1;
    }
    return known;
  }

  MMOPS_HOST_DEVICE Segment segment(int64_t m, const Faults&) const {
    const int64_t cell = key(m), previous = key(max<int64_t>(m - 1, 0)), next = key(min(m + 1, entries - 1));
    if (cell == cells || (m > 0 && previous == cell) || (skips_singles && next != cell)) return {};
    return {{m, m + 1 + (next == cell ? reach(m, 1, entries - 1 - m) : 0)}, cell};
  }

  // The run that holds the first entry of a chunk. Only its last chunk needs all of it: for the others it is
  // cut off a chunk away on either side, which saves most of the search.
  MMOPS_HOST_DEVICE Segment around(int64_t first, int64_t length) const {
    if (key(first) == cells) return {};
    const int after = reach(first, 1, min(length, entries - 1 - first));
    const int before = reach(first, -1, after < length ? first : min(length, first));
    return {{first - before, first + 1 + after}, key(first)};
  }

  MMOPS_HOST_DEVICE int64_t row(int64_t, int64_t entry) const {
    return carries_values ? entry : format.position(sorted[entry]);
  }
};

}  // namespace mmops
