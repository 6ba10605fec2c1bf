// Segment ids. A block finds the segments at both ends of its tile of entries, and each entry is then a short
// binary search between those. So no skew and no run of empty segments makes a block slow.
#include "common/reduce/segment_ids.h"
#include "cuda/primitives/launch.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 256, kEntriesPerThread = 8, kTileEntries = kThreads * kEntriesPerThread;

template <class Offset>
__global__ void __launch_bounds__(kThreads, kNoSpills) ids_kernel(const __grid_constant__ SegmentIds job) {
  const Offsets& segments = job.segments;
  const auto start_of = [&](int64_t m) -> int64_t {
    return *reinterpret_cast<const Offset*>(segments.offsets.data + m * segments.offsets.axes.stride[0]);
  };
  // The last segment that starts at or before `entry`, or else the first. All threads search together.
  const auto owner = [&](int64_t entry) {
    int64_t found = 0;
    for (int64_t others = segments.segments - 1; others > 0;) {
      const int64_t step = ceil_div(others, kThreads), probe = (threadIdx.x + 1) * step;
      const int64_t passed = step * __syncthreads_count(probe <= others && start_of(found + probe) <= entry);
      found += passed;
      others = min(others - passed, step - 1);
    }
    return int(found);
  };
  const int64_t tile = int64_t(blockIdx.x) * kTileEntries;
  const auto entry = [&](int i) { return tile + i * kThreads + threadIdx.x; };

  pdl_wait();
  const Span inside{start_of(0), start_of(segments.segments)};
  const int first = owner(tile), last = owner(tile + kTileEntries - 1);

  // The searches go in step, so that their loads overlap.
  int ids[kEntriesPerThread];
  for (int& id : ids) id = first;
  MMOPS_KEEP_LOOP
  for (int others = last - first; others > 0; others /= 2) {
    const int step = others - others / 2;
#pragma unroll
    for (int i = 0; i < kEntriesPerThread; ++i) ids[i] += start_of(ids[i] + step) <= entry(i) ? step : 0;
  }
#pragma unroll
  for (int i = 0; i < kEntriesPerThread; ++i)
    if (entry(i) < segments.entries)
      job.ids[entry(i)] = inside.begin <= entry(i) && entry(i) < inside.end ? ids[i] : -1;
}

}  // namespace

void run(const SegmentIds& job, const Context& context) {
  launch(job.segments.offsets.is_int64 ? ids_kernel<int64_t> : ids_kernel<int32_t>,
         {ceil_div(job.segments.entries, kTileEntries), kThreads}, context, job);
}

}  // namespace mmops::cuda
