// The steps of index_put.
#pragma once

#include "common/base/locator.h"
#include "common/sort/sort_pass.h"

namespace mmops {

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
  // Values this small go through the sort in place of their positions, and need no gather afterwards.
  static constexpr int kMaxCarriedBytes = 4;

  Locator<> locator;
  EntryFormat format;
  uint64_t* entries;
  Labels carried;  // optional: the bits of the values

  MMOPS_HOST_DEVICE int64_t steps() const { return ceil_div(locator.entries, kPerStep); }

  MMOPS_HOST_DEVICE void operator()(int64_t first, const Faults& faults) const {
    int64_t cells[kPerStep];
    uint32_t payloads[kPerStep];
    for (int i = 0; i < kPerStep; ++i) payloads[i] = min(first + i * steps(), locator.entries - 1);
    if (carried.data)
      carried.visit([&](auto type) {
        for (uint32_t& payload : payloads) payload = carried.load<typename decltype(type)::type>(payload);
      });
    locator.find(first, steps(), cells, faults);
    for (int i = 0; i < kPerStep; ++i)
      if (const int64_t entry = first + i * steps(); entry < locator.entries)
        entries[entry] = format.pack(cells[i] < 0 ? locator.cells : cells[i], payloads[i]);
  }
};

}  // namespace mmops
