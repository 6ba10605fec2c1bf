// Everything that the index-driven engines can be asked to do. An op joins by adding to a list here.
#pragma once

#include <variant>

#include "common/indexing.h"
#include "common/reduction.h"
#include "common/routing.h"
#include "common/segments.h"
#include "common/sort.h"

namespace mmops {

using Route = std::variant<GatherRoute, DispatchRoute, SplitRoute, JoinRoute, MaskedRoute, TextImageRoute,
                           IndexRoute<1>, IndexRoute<kMaxAxes>>;

using Segmentation = std::variant<Choices, Offsets, Bins, Runs, Broadcasts>;

// Independent work on each of a range of integers: `void operator()(int64_t, const Faults&) const`.
using Step = std::variant<GroupOffsets, MarkSuperseded, SideRanks, TextImageTargets, SegmentIds, Locate,
                          PackCells, MatchMasks, StoreParts>;

// What a route's moves carry. With weights, move i is multiplied by weight i, as elements of `dtype`.
struct Cargo {
  int64_t row_bytes;
  Weights weights;
  Dtype dtype;
};

}  // namespace mmops
