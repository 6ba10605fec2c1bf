// Which row goes where in index_put.
//
// The dimensions of x that are indexed number its *cells*, and the others make up the row in each cell. The
// indices broadcast to a set of *entries*, each of which names a cell.
#pragma once

#include "common/reduction.h"
#include "common/route.h"
#include "common/sort.h"

namespace mmops {

// One index tensor.
struct IndexTerm {
  Indices index;  // broadcast over the entries; for a mask, the flat positions of its true elements
  int64_t extent;
  const int32_t* true_count;  // masks only
};

// From an entry to its cell, for up to kCapacity index tensors.
template <int kCapacity = kMaxAxes>
struct Locator {
  int64_t entries, cells;
  // With masks, the entries' last axis is `width` long, of which the device knows `*length` to be in use.
  int64_t width;
  const int32_t* length;
  int count;
  IndexTerm terms[kCapacity];

  // Finds several cells at once, so that the loads overlap. A cell is negative if its entry is past the last,
  // not in use, or faulty.
  template <int kCount>
  MMOPS_HOST_DEVICE void find(int64_t first, int64_t step, int64_t (&found)[kCount],
                              const Faults& faults) const {
    const auto rank = [&](int i) { return int64_t(uint64_t(first + i * step) % uint64_t(width)); };
    for (int i = 0; i < kCount; ++i)
      found[i] = first + i * step < entries && (!length || rank(i) < *length) ? 0 : -1;
    MMOPS_KEEP_LOOP
    for (int t = 0; t < (kCapacity == 1 ? 1 : count); ++t) {
      const IndexTerm& term = terms[t];
      Index loaded[kCount] = {};
      for (int i = 0; i < kCount; ++i)
        if (found[i] >= 0)
          loaded[i] = term.index.load(!term.true_count        ? first + i * step
                                      : *term.true_count == 1 ? 0
                                                              : rank(i));
      for (int i = 0; i < kCount; ++i) {
        if (found[i] < 0) continue;
        const int64_t index = loaded[i], wrapped = index < 0 ? index + term.extent : index;
        found[i] = within(wrapped, term.extent) ? found[i] * term.extent + wrapped : -1;
        if (found[i] < 0) faults.report(FaultKind::kIndex, index, term.extent);
      }
    }
  }

  MMOPS_HOST_DEVICE int64_t operator()(int64_t entry, const Faults& faults) const {
    int64_t cell[1];
    find(entry, 0, cell, faults);
    return cell[0];
  }
};

// Broadcasts the masks' true counts as their `nonzero()` would be. On a mismatch no entry is used.
struct MatchMasks {
  const int32_t* offsets;  // 0 and the true count, for each mask
  int masks;
  int64_t index_length, values_length;  // 1 if that side leaves it to the masks
  int32_t* length;

  MMOPS_HOST_DEVICE void operator()(int64_t, const Faults& faults) const {
    *length = 0;
    int64_t common = index_length;
    for (int mask = 0; mask < masks; ++mask) {
      const int64_t count = offsets[2 * mask + 1];
      if (count != 1 && common != 1 && count != common)
        return faults.report(FaultKind::kMaskCount, count, common);
      if (count != 1) common = count;
    }
    if (values_length != 1 && common != values_length)
      return faults.report(FaultKind::kMaskCount, common, values_length);
    *length = common;
  }
};

// Writes each entry's cell.
struct Locate {
  Locator<> locator;
  int64_t* cells;

  MMOPS_HOST_DEVICE void operator()(int64_t entry, const Faults& faults) const {
    cells[entry] = locator(entry, faults);
  }
};

// Packs each entry for a sort by cell. A step takes several, so that their loads overlap.
struct PackCells {
  static constexpr int kPerStep = 4;
  // Values this small can ride through the sort in place of their positions, and need no gather afterwards.
  static constexpr int kMostCarriedBytes = 4;

  Locator<> locator;
  EntryFormat format;
  uint64_t* entries;
  Labels carried;  // optional: the bits of the values

  MMOPS_HOST_DEVICE int64_t steps() const { return ceil_div(locator.entries, kPerStep); }

  MMOPS_HOST_DEVICE void operator()(int64_t first, const Faults& faults) const {
    int64_t cells[kPerStep];
    uint32_t riders[kPerStep];
    for (int i = 0; i < kPerStep; ++i) riders[i] = lesser(first + i * steps(), locator.entries - 1);
    if (carried.data)
      carried.visit([&](auto type) {
        for (uint32_t& rider : riders) rider = carried.load<typename decltype(type)::type>(rider);
      });
    locator.find(first, steps(), cells, faults);
    for (int i = 0; i < kPerStep; ++i)
      if (const int64_t entry = first + i * steps(); entry < locator.entries)
        entries[entry] = format.pack(cells[i] < 0 ? locator.cells : cells[i], riders[i]);
  }
};

// x[cell of e] = values[e], or the other way. Both may have batches of rows, which all use the same indices.
// A launch takes longer the more bytes it is passed, so a lone index tensor has an instance of its own.
template <int kCapacity>
struct IndexRoute : RouteTraits {
  static constexpr bool kInPlace = true, kScatters = true;

  Rows x, values;
  bool is_put;
  const bool* superseded;  // optional: the entries that a later one overwrites
  Locator<kCapacity> locator;

  int64_t moves() const { return values.count; }
  Access access() const { return x.access() | values.access(); }
  MMOPS_HOST_DEVICE const Rows* foreseen() const { return is_put ? &values : nullptr; }

  MMOPS_HOST_DEVICE Move operator()(int64_t i, const Faults& faults) const {
    const int64_t batch = i < locator.entries ? 0 : uint64_t(i) / uint64_t(locator.entries);
    const int64_t entry = i - batch * locator.entries;
    if (superseded && superseded[entry]) return {};
    const int64_t cell = locator(entry, faults);
    const Row row = cell < 0 ? Row{} : x[batch * locator.cells + cell];
    return is_put ? Move{values[i], row} : Move{row, values[i]};
  }
};

// The runs of equal keys in sorted entries. Segment m is the run that starts at entry m, if one does, so the
// work follows the number of entries, however many cells there are.
struct Runs : SegmentationTraits {
  static constexpr bool kAreRuns = true;

  int64_t segments, entries, cells;
  const uint64_t* sorted;
  EntryFormat format;
  bool carries_values;  // if so, the entries are the rows

  int64_t visits() const { return entries; }
  int64_t longest() const { return entries; }

  MMOPS_HOST_DEVICE int64_t key(int64_t entry) const { return format.key(sorted[entry]); }

  // How many of the `most` entries after `entry`, or before it, are in its run. Each trip to memory tries
  // several, in steps that grow until one lands outside and then shrink.
  MMOPS_HOST_DEVICE int reach(int64_t entry, int direction, int most) const {
    constexpr int kWays = 8;
    const int64_t cell = key(entry);
    int known = 0;
    bool grows = true;
    MMOPS_KEEP_LOOP
    for (int64_t step = 1; step > 0 && known < most; step = grows ? step * kWays : step / kWays) {
      int inside = 0;
      for (int i = 1; i < kWays; ++i)
        inside += key(entry + direction * lesser<int64_t>(known + i * step, most)) == cell;
      known = lesser<int64_t>(known + inside * step, most);
      grows &= inside == kWays - 1;
    }
    return known;
  }

  MMOPS_HOST_DEVICE Segment segment(int64_t m, const Faults&) const {
    const int64_t cell = key(m), previous = key(greater<int64_t>(m - 1, 0)),
                  next = key(lesser(m + 1, entries - 1));
    if (cell == cells || (m > 0 && previous == cell)) return {};
    return {{m, m + 1 + (next == cell ? reach(m, 1, entries - 1 - m) : 0)}, cell};
  }

  // The run that holds the first entry of a chunk. Only its last chunk needs all of it: for the others it is
  // cut off a chunk away on either side, which saves most of the search.
  MMOPS_HOST_DEVICE Segment around(int64_t first, int64_t length) const {
    if (key(first) == cells) return {};
    const int after = reach(first, 1, lesser(length, entries - 1 - first));
    const int before = reach(first, -1, after < length ? first : lesser(length, first));
    return {{first - before, first + 1 + after}, key(first)};
  }

  MMOPS_HOST_DEVICE int64_t row(int64_t, int64_t entry) const {
    return carries_values ? entry : format.position(sorted[entry]);
  }
};

// The gradient of values that were broadcast along rows: each choice names a cell of `spread` rows.
struct Broadcasts : Choices {
  static constexpr bool kIsTuned = false;

  int64_t spread;

  MMOPS_HOST_DEVICE int64_t row(int64_t, int64_t entry) const {
    const int64_t choice = uint64_t(entry) / uint64_t(spread), cell = slot[choice];
    return cell < 0 ? -1 : entry + (cell - choice) * spread;
  }
};

// x[cell of e] += values[e], element by element, with no sort: by atomics on CUDA, and in order on the CPU.
struct ScatterAdd {
  // A 16-bit sum would stall, and CUDA has no atomics for the rest.
  static constexpr bool supports(Dtype dtype) {
    return dtype == Dtype::kFloat || dtype == Dtype::kDouble || dtype == Dtype::kInt32 ||
           dtype == Dtype::kInt64;
  }

  template <class F>
  auto visit(F f) const {
    if (dtype == Dtype::kFloat) return f(Type<float>{});
    if (dtype == Dtype::kDouble) return f(Type<double>{});
    return dtype == Dtype::kInt32 ? f(Type<unsigned>{}) : f(Type<unsigned long long>{});
  }

  Dtype dtype;
  int64_t row_bytes;
  Rows x, values;
  Locator<> locator;
};

}  // namespace mmops
