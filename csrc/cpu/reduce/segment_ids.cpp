// Segment ids on the CPU. A thread searches once, and then walks along the offsets.
#include "common/reduce/segment_ids.h"

#include <ATen/Parallel.h>

#include <algorithm>

namespace mmops::cpu {

void run(const SegmentIds& job, const Context&) {
  constexpr int64_t kGrain = 1 << 16;
  const Offsets& segments = job.segments;
  at::parallel_for(0, segments.entries, kGrain, [&](int64_t first, int64_t last) {
    int64_t entry = std::clamp(segments.offsets[0], first, last);
    std::fill(job.ids + first, job.ids + entry, -1);
    for (int64_t m = std::max<int64_t>(segments.owner(entry), 0); m < segments.segments && entry < last;
         ++m) {
      const int64_t end = std::clamp(segments.offsets[m + 1], entry, last);
      std::fill(job.ids + entry, job.ids + end, m);
      entry = end;
    }
    std::fill(job.ids + entry, job.ids + last, -1);
  });
}

}  // namespace mmops::cpu
