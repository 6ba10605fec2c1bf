// The instances of `ForEach`.
#include <algorithm>

#include "common/map/index_steps.h"
#include "common/map/modality_steps.h"
#include "common/map/plan_steps.h"
#include "common/move/plan_routes.h"
#include "common/reduce/claims.h"
#include "common/reduce/segments.h"
#include "cpu/map/for_each.h"

namespace mmops::cpu {

// These two steps each search a sorted array. A thread searches once, and then walks on from there.

template <>
void run_range(const GroupOffsets& step, int64_t first, int64_t last, const Faults& faults) {
  step(first, faults);
  const auto [entries, count, format, offsets] = step;
  for (int64_t group = first + 1, entry = offsets[first]; group < last; ++group) {
    while (entry < count && format.key(entries[entry]) < group) ++entry;
    offsets[group] = entry;
  }
}

template <>
void run_range(const SegmentIds& step, int64_t first_step, int64_t last_step, const Faults&) {
  const int64_t first = first_step * step.kPerStep,
                last = min(last_step * step.kPerStep, step.segmentation.entries);
  const Indices& offsets = step.segmentation.offsets;
  int64_t entry = std::clamp(offsets[0], first, last);
  std::fill(step.ids + first, step.ids + entry, -1);
  for (int64_t m = std::max<int64_t>(step.segmentation.owner(entry), 0);
       m < step.segmentation.segments && entry < last; ++m) {
    const int64_t end = std::clamp(offsets[m + 1], entry, last);
    std::fill(step.ids + entry, step.ids + end, m);
    entry = end;
  }
  std::fill(step.ids + entry, step.ids + last, -1);
}

template void run(const ForEach<GroupOffsets>&, const Context&);
template void run(const ForEach<SequenceOffsets>&, const Context&);
template void run(const ForEach<MarkSuperseded>&, const Context&);
template void run(const ForEach<SideRanks>&, const Context&);
template void run(const ForEach<TextImageTargets>&, const Context&);
template void run(const ForEach<SegmentIds>&, const Context&);
template void run(const ForEach<CheckOffsets>&, const Context&);
template void run(const ForEach<KeepFirst>&, const Context&);
template void run(const ForEach<FlatRows>&, const Context&);
template void run(const ForEach<Locate>&, const Context&);
template void run(const ForEach<PackLinks>&, const Context&);
template void run(const ForEach<PackCells>&, const Context&);
template void run(const ForEach<MatchMasks>&, const Context&);
template void run(const ForEach<StoreParts>&, const Context&);

}  // namespace mmops::cpu
