// The steps of the text/image ops.
#pragma once

#include "common/sort/sort_pass.h"

namespace mmops {

// Packs each token with the row that it scatters to, numbering text rows first.
struct TextImageTargets {
  Labels types;
  Indices indices[2];
  int64_t rows[2];
  EntryFormat format;
  uint64_t* entries;

  MMOPS_HOST_DEVICE void operator()(int64_t token, const Faults&) const {
    const int64_t type = types[token], side = type > 0, row = indices[side][token];
    entries[token] =
        format.pack(type >= 0 && within(row, rows[side]) ? side * rows[0] + row : rows[0] + rows[1], token);
  }
};

// Turns the slots of a text/image plan into ranks within each side. `text` holds the slots on entry.
struct SideRanks {
  int32_t *text, *image;
  const int32_t* offsets;

  MMOPS_HOST_DEVICE void operator()(int64_t token, const Faults&) const {
    const int32_t slot = text[token], text_count = offsets[1];
    text[token] = slot < text_count ? slot : -1;
    image[token] = slot < text_count ? -1 : slot - text_count;
  }
};

}  // namespace mmops
