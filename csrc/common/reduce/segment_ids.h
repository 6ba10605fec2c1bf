// The segment of each entry, or -1 if it has none.
#pragma once

#include "common/reduce/segments.h"

namespace mmops {

// Whatever the offsets are, each id is a segment's or -1.
struct SegmentIds {
  Offsets segments;
  int32_t* ids;
};

namespace cpu {
void run(const SegmentIds& job, const Context& context);
}
namespace cuda {
void run(const SegmentIds& job, const Context& context);
}

}  // namespace mmops
