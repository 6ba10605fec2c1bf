// From the indices of index_put to the rows that they name.
//
// The dimensions of x that are indexed number its *cells*, and the others make up the row in each cell. The
// indices broadcast to a set of *entries*, each of which names a cell.
#pragma once

#include "common/base/faults.h"
#include "common/base/operands.h"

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

}  // namespace mmops
