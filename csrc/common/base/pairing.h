// Checks that a plan's `slot` and `source` are each other's inverse. An op often follows one of them and its
// gradient the other, so a plan in which they disagree would give a wrong gradient.
#pragma once

#include "common/base/faults.h"
#include "common/base/operands.h"

namespace mmops {

struct Pairing {
  Indices slot, source;

  // For a key whose slot is `row`, which must be within the plan.
  MMOPS_HOST_DEVICE void check_source(int64_t key, int64_t row, const Faults& faults) const {
    if (source[row] != key) faults.report(FaultKind::kPairing, key, row);
  }

  // For a packed row whose source is `key`, which must be within the plan.
  MMOPS_HOST_DEVICE void check_slot(int64_t key, int64_t row, const Faults& faults) const {
    if (slot[key] != row) faults.report(FaultKind::kPairing, key, row);
  }

  // Checks key i and packed row i of a plan whose groups end at `last_offset`. Returns the key's row, or -1.
  MMOPS_HOST_DEVICE int64_t check_both(int64_t i, int64_t last_offset, const Faults& faults) const {
    const int64_t used = min(max<int64_t>(last_offset, 0), slot.count), row = slot[i], key = source[i];
    const bool is_packed = row >= 0 && faults.check(FaultKind::kSlot, row, used);
    if (is_packed) check_source(i, row, faults);
    if (i < used && faults.check(FaultKind::kSource, key, slot.count)) check_slot(key, i, faults);
    return is_packed ? row : -1;
  }
};

}  // namespace mmops
