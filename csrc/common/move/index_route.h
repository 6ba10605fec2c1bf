// The route of index_put.
#pragma once

#include "common/base/locator.h"
#include "common/move/move_rows.h"

namespace mmops {

// x[cell of e] = values[e], or the other way. Both may have batches of rows, which all use the same indices.
// Launch time grows with the size of the parameters, so one index tensor uses kCapacity = 1.
template <int kCapacity>
struct IndexRoute : RouteTraits {
  static constexpr bool kInPlace = true, kScatters = true;

  Rows x, values;
  bool is_put;
  const bool* superseded;  // optional: the entries that a later one overwrites
  Locator<kCapacity> locator;

  int64_t moves() const { return values.count; }
  Access access() const { return x.access() | values.access(); }
  MMOPS_HOST_DEVICE const Rows* prefetched() const { return is_put ? &values : nullptr; }

  MMOPS_HOST_DEVICE Move operator()(int64_t i, const Faults& faults) const {
    const int64_t batch = i < locator.entries ? 0 : uint64_t(i) / uint64_t(locator.entries);
    const int64_t entry = i - batch * locator.entries;
    if (superseded && superseded[entry]) return {};
    const int64_t cell = locator(entry, faults);
    const Row row = cell < 0 ? Row{} : x[batch * locator.cells + cell];
    return is_put ? Move{values[i], row} : Move{row, values[i]};
  }
};

}  // namespace mmops
