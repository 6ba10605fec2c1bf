// Which tile of a grouped product has which number. The plan is only on the device, so each warp works that
// out for itself, and no launch has to list the tiles. See Note [Grouped products].
#pragma once

#include "cuda/experts/kernels.h"
#include "cuda/primitives/launch.cuh"

namespace mmops::cuda::experts {

constexpr int kStepDepth = 64;  // of k

struct Range {
  int begin, end;
};

// `m` runs to the end of the group or the matrix, which may be past the tile's.
struct Tile {
  int group;
  Range m, k;
  int n;

  __device__ int steps() const { return max<int>(ceil_div(k.end - k.begin, kStepDepth), 0); }
  // Where k runs over a group's rows, it is the first step that is partial. See tensor_maps.cuh.
  __device__ int first_k(bool is_outer) const { return is_outer ? k.end - steps() * kStepDepth : k.begin; }
};

struct TileShape {
  int m, n;
};

// At least as many as there are.
template <class Job>
int64_t most_tiles(const Job& job, TileShape shape) {
  const int64_t rows = job.groups.rows, groups = job.groups.count;
  return ceil_div(job.n, shape.n) *
         (job.is_outer() ? groups * ceil_div(job.a.columns, shape.m) : min(rows, rows / shape.m + groups));
}

// Spread over `threads` threads. The schedule and the loads only keep a wrong plan from doing harm.
__device__ inline void check_plan(const Groups& groups, int64_t thread, int64_t threads,
                                  const Faults& faults) {
  if (thread == 0 && groups.offsets[0] != 0) faults.report(FaultKind::kOffset, groups.offsets[0], 0);
  MMOPS_KEEP_LOOP
  for (int64_t g = thread; g < groups.count; g += threads)
    checked_span(groups.offsets[g], groups.offsets[g + 1], groups.rows, faults);
  if (!groups.source || thread >= groups.rows) return;
  const int used = groups.offsets[groups.count];
  if (used > groups.rows) return;
  MMOPS_KEEP_LOOP
  for (int64_t row = thread; row < used; row += threads)
    faults.check(FaultKind::kSource, groups.source[row], groups.rows);
}

// All the lanes of a warp call it together, with numbers that do not decrease.
template <bool kIsOuter>
class Schedule {
 public:
  __device__ explicit Schedule(TileShape shape) : shape_(shape) {}

  // False once `number` is past the last tile.
  template <class Job>
  __device__ bool find(const Job& job, int number, Tile& tile) {
    const Groups& groups = job.groups;
    const int across = count(job.n, shape_.n);
    if constexpr (kIsOuter) {
      const int per_group = count(job.a.columns, shape_.m) * across;
      if (tile.group = number / per_group; tile.group >= groups.count) return false;
      tile.m = {0, job.a.columns};
      tile.k = {bounded(groups, tile.group), bounded(groups, tile.group + 1)};
      number -= tile.group * per_group;
    } else {
      unsigned reached;
      while (!(reached = __ballot_sync(kFullWarp, number < tiles_end_)))
        if (!next_groups(groups, across)) return false;
      const int lane = __ffs(reached) - 1;
      tile.group = first_group_ + lane;
      tile.m = {from(lane, rows_.begin), from(lane, rows_.end)};
      tile.k = {0, job.a.columns};
      number -= from(lane, tiles_end_) - count(tile.m.end - tile.m.begin, shape_.m) * across;
    }
    const int down = count(tile.m.end - tile.m.begin, shape_.m);
    const int band = number / (kBandTiles * across) * kBandTiles, height = min(down - band, kBandTiles);
    number -= band * across;
    tile.m.begin += (band + number % height) * shape_.m;
    tile.n = number / height * shape_.n;
    return true;
  }

 private:
  static constexpr int kLast = kWarpSize - 1;

  __device__ static int count(unsigned extent, unsigned step) { return (extent + step - 1) / step; }
  __device__ static int from(int lane, int value) { return __shfl_sync(kFullWarp, value, lane); }
  __device__ static int bounded(const Groups& groups, int group) {
    return min(max(groups.offsets[min(group, groups.count)], 0), groups.rows);
  }

  template <class Combine>
  __device__ static int inclusive_scan(int value, Combine combine) {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2)
      if (const int before = __shfl_up_sync(kFullWarp, value, step); threadIdx.x % kWarpSize >= step)
        value = combine(before, value);
    return value;
  }

  // Each lane takes one of the next 32 groups. A running maximum keeps wrong offsets from overlapping.
  __device__ bool next_groups(const Groups& groups, int across) {
    if (first_group_ += kWarpSize; first_group_ >= groups.count) return false;
    const int lane = threadIdx.x % kWarpSize, rows_before = from(kLast, rows_.end);
    const int end = max(bounded(groups, first_group_ + lane + 1), rows_before);
    rows_.end = inclusive_scan(end, [](int a, int b) { return max(a, b); });
    const int previous = __shfl_up_sync(kFullWarp, rows_.end, 1);
    rows_.begin = lane == 0 ? rows_before : previous;
    const int tiles =
        first_group_ + lane < groups.count ? count(rows_.end - rows_.begin, shape_.m) * across : 0;
    tiles_end_ = from(kLast, tiles_end_) + inclusive_scan(tiles, [](int a, int b) { return a + b; });
    return true;
  }

  TileShape shape_;
  int first_group_ = -kWarpSize;
  Range rows_ = {};    // of this lane's group
  int tiles_end_ = 0;  // the tiles of that group and those before it
};

}  // namespace mmops::cuda::experts
