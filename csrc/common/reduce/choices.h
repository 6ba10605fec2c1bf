// The segmentations whose segments all have one length.
#pragma once

#include "common/reduce/reduce_rows.h"

namespace mmops {

// Token t sums the rows slot[t, :].
struct Choices : SegmentationTraits {
  static constexpr bool kNegativeIsPadding = true, kHasWeights = true;
  static constexpr FaultKind kRowFault = FaultKind::kSlot;
  template <class T>
  static constexpr bool kTakes = true;

  int64_t segments, entries, per_token;
  Indices slot;
  bool skip_padding;  // with one choice, in place: a token that is padding keeps its row untouched

  int64_t visits() const { return max(segments, entries); }
  int64_t longest() const { return per_token; }
  MMOPS_HOST_DEVICE Segment segment(int64_t t, const Faults&) const {
    if (skip_padding && slot[t] < 0) return {};
    return {{t * per_token, (t + 1) * per_token}, t};
  }
  MMOPS_HOST_DEVICE int64_t owner(int64_t entry) const { return entry / per_token; }
  MMOPS_HOST_DEVICE Index row(int64_t, int64_t entry) const { return slot.load(entry); }
};

// The gradient of values that were broadcast along rows: each choice names a cell of `spread` rows.
struct Broadcasts : Choices {
  static constexpr bool kIsVectorized = false, kHasWeights = false;
  template <class T>
  static constexpr bool kTakes = kIsReal<T>;

  int64_t spread;

  MMOPS_HOST_DEVICE int64_t row(int64_t, int64_t entry) const {
    const int64_t choice = uint64_t(entry) / uint64_t(spread), cell = slot[choice];
    return cell < 0 ? -1 : entry + (cell - choice) * spread;
  }
};

}  // namespace mmops
