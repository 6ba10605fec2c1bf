// The steps of a plan's capacity, and of checking and flattening indices.
#pragma once

#include "common/reduce/segments.h"

namespace mmops {

// Keeps the first keys of each group of a plan. `kept` has the new offsets, and `source` is full of -1.
struct KeepFirst {
  Offsets groups;
  const int32_t* kept;
  int32_t *slot, *source;

  MMOPS_HOST_DEVICE void operator()(int64_t key, const Faults&) const {
    if (slot[key] < 0) return;
    const int64_t group = groups.owner(slot[key]), row = kept[group] + slot[key] - groups.offsets[group];
    slot[key] = row < kept[group + 1] ? row : -1;
    if (row < kept[group + 1]) source[row] = key;
  }
};

struct CheckOffsets {
  Offsets segmentation;

  MMOPS_HOST_DEVICE void operator()(int64_t segment, const Faults& faults) const {
    segmentation.segment(segment, faults);
  }
};

// From an index within its own batch entry to one among all their rows, or -1.
struct FlatRows {
  Indices index;
  int64_t per_entry, rows;  // the indices and the rows of one
  int64_t* flat;

  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults& faults) const {
    const int64_t row = index[i];
    flat[i] = row >= 0 && faults.check(FaultKind::kIndex, row, rows) ? i / per_entry * rows + row : -1;
  }
};

// found[i] = table[slot[i]], or -1 for a negative slot. A step takes several, so that their loads overlap.
struct LookUp {
  static constexpr int kPerStep = 4;

  Indices table, slot;
  int32_t* found;

  MMOPS_HOST_DEVICE int64_t steps() const { return ceil_div(slot.count, kPerStep); }

  MMOPS_HOST_DEVICE void operator()(int64_t first, const Faults& faults) const {
    Index slots[kPerStep], values[kPerStep];
    for (int i = 0; i < kPerStep; ++i) slots[i] = slot.load(min(first + i * steps(), slot.count - 1));
    for (int i = 0; i < kPerStep; ++i) {
      const int64_t row = slots[i];
      values[i] =
          row >= 0 && faults.check(FaultKind::kSlot, row, table.count) ? table.load(row) : Index::of(-1);
    }
    for (int i = 0; i < kPerStep; ++i)
      if (first + i * steps() < slot.count) found[first + i * steps()] = int64_t(values[i]);
  }
};

}  // namespace mmops
