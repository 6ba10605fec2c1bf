// Inverting an index, and finding out whether its values are distinct, without a sort.
#pragma once

#include "common/base/context.h"
#include "common/sort/sort_pass.h"

namespace mmops {

// Entry e goes from row from[e], or e itself, to row to[e]. A negative index drops it.
struct Links {
  struct Link {
    int32_t from = -1, to = -1;
  };

  Indices from, to;
  int64_t from_rows, to_rows;  // both below 2^31

  // Finds several at once, so that the loads overlap. Those past the last entry are dropped.
  template <int kCount>
  MMOPS_HOST_DEVICE void find(int64_t first, int64_t step, Link (&links)[kCount],
                              const Faults& faults) const {
    Index loaded[kCount][2];
    for (int i = 0; i < kCount; ++i) {
      const int64_t entry = min(first + i * step, to.count - 1);
      loaded[i][0] = from ? from.load(entry) : Index::of(entry);
      loaded[i][1] = to.load(entry);
    }
    for (int i = 0; i < kCount; ++i) {
      const int64_t source = loaded[i][0], target = loaded[i][1];
      const bool is_live = first + i * step < to.count && source >= 0 && target >= 0 &&
                           faults.check(FaultKind::kIndex, source, from_rows) &&
                           faults.check(FaultKind::kIndex, target, to_rows);
      links[i] = is_live ? Link{int32_t(source), int32_t(target)} : Link{};
    }
  }
};

// Each link claims its target: sources[to] = from, and -1 for a row that none names. Any of a row's claims
// may be the one that stays.
struct Claims {
  Links links;
  int32_t* sources;  // one for each row, and then `*lost()`

  // The number of claims that did not stay, which is 0 if the targets are distinct.
  MMOPS_HOST_DEVICE int32_t* lost() const { return sources + links.to_rows; }
};

namespace cpu {
void run(const Claims& job, const Context& context);
}
namespace cuda {
void run(const Claims& job, const Context& context);
}

// Packs each link for a sort by its target.
struct PackLinks {
  static constexpr int kPerStep = 8;

  Links links;
  EntryFormat format;
  uint64_t* entries;
  Condition only_if;

  MMOPS_HOST_DEVICE int64_t steps() const { return ceil_div(links.to.count, kPerStep); }

  MMOPS_HOST_DEVICE void operator()(int64_t first, const Faults& faults) const {
    if (only_if.is_false()) return;
    Links::Link found[kPerStep];
    links.find(first, steps(), found, faults);
    for (int i = 0; i < kPerStep; ++i)
      if (const int64_t entry = first + i * steps(); entry < links.to.count)
        entries[entry] =
            found[i].to < 0 ? format.pack(links.to_rows, 0) : format.pack(found[i].to, found[i].from);
  }
};

}  // namespace mmops
