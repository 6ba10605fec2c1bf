// A stable sort of labels into groups, made of passes of the sort engine.
#pragma once

#include <c10/util/FunctionRef.h>

#include "common/sort/sort_pass.h"
#include "ops/core/op.h"

namespace mmops {

struct SortKeys {
  Labels labels;
  KeyKind kind;
  int64_t groups;

  EntryFormat format() const { return EntryFormat::of(labels.count); }
};

// Where a sort leaves what its caller wants of it. See `route_plan` for the arrays.
struct SortOutputs {
  int32_t *slot = nullptr, *source = nullptr, *offsets = nullptr;
  CountCheck check;
};

void sort_keys(const Op& op, const Backend& backend, const SortKeys& keys, const SortOutputs& outputs);

// Sorts the `count` entries that `write_entries` packs, whose keys run from 0 to `groups`.
Tensor sorted_entries(const Op& op, const Backend& backend, int64_t count, int64_t groups, EntryFormat format,
                      c10::function_ref<void(uint64_t*)> write_entries, Condition only_if = {});

// For each of `count` writes, whether a later one names the same place. A scatter that skips those is
// deterministic, and its last write wins. The entries are in `EntryFormat::of(count)`.
Tensor find_superseded(const Op& op, const Backend& backend, int64_t count, int64_t places,
                       c10::function_ref<void(uint64_t*)> write_entries);

}  // namespace mmops
