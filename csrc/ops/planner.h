// The planner: a stable sort of labels into groups.
#pragma once

#include "ops/op.h"

namespace mmops {

struct SortKeys {
  Labels labels;
  KeyKind kind;
  int64_t groups;

  EntryFormat format() const { return {bit_width(labels.count)}; }
};

// Where a sort leaves what its caller wants of it. See `route_plan` for the first three.
struct SortOutputs {
  int32_t *slot = nullptr, *source = nullptr, *offsets = nullptr;
  uint64_t* entries = nullptr;
  CountCheck check;
};

// Refuses a sort that is past the limits. For callers that would do much work before `sort_keys` does.
void check_sortable(const Op& op, int64_t count, int64_t groups);

void sort_keys(const Op& op, Backend& backend, const SortKeys& keys, const SortOutputs& outputs);

// The keys and their positions, sorted, as `keys.format()` packs them.
Tensor sorted_entries(const Op& op, Backend& backend, const SortKeys& keys);

// For each of `targets`, whether a later one names the same place. A scatter that skips those is
// deterministic, and its last write wins.
Tensor find_superseded(const Op& op, Backend& backend, const Tensor& targets, int64_t places);

// Ranks `mask`, and sets each masked row of `job.out` to the next of `job.rows`, or adds that to `job.base`.
// The other rows are those of the base. A true count other than `expected`, if that is not negative, is a
// fault.
void scatter_by_mask(const Op& op, Backend& backend, const Tensor& mask, int64_t expected, bool accumulate,
                     const Reduction& job);

}  // namespace mmops
