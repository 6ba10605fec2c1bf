// The routes that follow a mask or token types.
#pragma once

#include "common/move/move_rows.h"

namespace mmops {

// out[i] = mask[i] ? src[rank[i]] : base[i]. Without ranks the masked rows become zero, and without a base
// the other rows stay as they are. The sort that made `rank` has checked the true count.
struct MaskedRoute : RouteTraits {
  static constexpr int kLookups = 1;

  Rows base, src, out;
  Labels mask;
  const int32_t* rank;

  int64_t moves() const { return out.count; }
  Access access() const { return base.access() | src.access() | out.access(); }

  MMOPS_HOST_DEVICE Move operator()(int64_t i, const Faults&) const {
    const int64_t row = rank ? rank[i] : mask.load<uint8_t>(i) ? 0 : -1;
    if (row >= 0) return {row < src.count ? src[row] : Row{}, out[i]};
    return base ? Move{base[i], out[i]} : Move{};
  }
};

// Between tokens and the buffer of their side, either way. Side 0 is text, and side 1 image.
struct TextImageRoute : RouteTraits {
  static constexpr bool kInPlace = true;

  Rows from[2], to[2];
  Labels types;
  Indices indices[2];
  bool is_scatter;
  const bool* superseded = nullptr;  // optional: the tokens that a later one overwrites

  int64_t moves() const { return types.count; }
  Access access() const { return from[0].access() | from[1].access() | to[0].access() | to[1].access(); }

  MMOPS_HOST_DEVICE Move operator()(int64_t token, const Faults& faults) const {
    // Loading both indices beside the type saves a round trip to memory.
    const Index text_row = indices[0].load(token), image_row = indices[1].load(token);
    const int64_t type = types[token];
    if (type < 0 || (superseded && superseded[token])) return {};
    const int side = type > 0;
    const Rows& buffer = is_scatter ? to[side] : from[side];
    const int64_t row = side ? image_row : text_row;
    const Row place = faults.check(FaultKind::kIndex, row, buffer.count) ? buffer[row] : Row{};
    return is_scatter ? Move{from[side][token], place} : Move{place, to[side][token]};
  }
};

}  // namespace mmops
