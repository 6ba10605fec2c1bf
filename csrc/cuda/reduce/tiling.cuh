// How reduce_vecs.cuh shares tasks and columns among its blocks.
#pragma once

#include <numeric>

#include "cuda/reduce/partials.cuh"

namespace mmops::cuda::reduce_vecs {

constexpr int kMaxTaskEntries = 2 * kChunk;
constexpr int kMaxTermBytes = 8 << 10;  // of a block's shared memory

constexpr int kMaxRowThreads = 64;

// A block has one weight for each row, so its part of the columns must lie within a head. This is the widest
// such part, in vectors, for aligned heads in a slab that starts at `first_byte`.
inline int vecs_within_head(const Reduction& job, int64_t first_byte) {
  const int64_t whole = std::gcd(job.head_bytes(), first_byte) / kVecBytes;
  int vecs = kMaxRowThreads;
  while (whole % vecs != 0) --vecs;
  return vecs;
}

// A block takes some tasks, and one part of their columns, which is `row_threads` threads wide.
struct Tiling {
  FastDivmod row_threads, parts;
  int tasks, chunk_tasks;
  int capacity;  // the terms that shared memory holds
  int part_bytes;
  // The parts of a row that come before the slab, and those in a head.
  uint32_t first_part = 0;
  FastDivmod head_parts = INT32_MAX;
  // With about one row to a task, a thread has too few loads to keep DRAM busy, and prefetching gains 6
  // points of copy speed on an H100. With more rows it loses 3 to 12.
  bool prefetches;
  int64_t chunk_tiles, tiles;
  FastDivmod chunk_tile_spacing;

  template <class Segmentation>
  Tiling(const Segmentation& segmentation, const Reduction& job, int64_t chunks, int64_t first_byte,
         int64_t row_vecs, int term_bytes, bool is_aligned) {
    constexpr int kLineVecs = 8;
    parts = max<int64_t>(ceil_div(row_vecs, kMaxRowThreads), 1);
    row_threads = parts.divisor() == 1 ? max<int64_t>(row_vecs, 1)
                                       : ceil_div(row_vecs, parts.divisor() * int64_t(kLineVecs)) * kLineVecs;
    if (job.heads > 1) {
      row_threads = vecs_within_head(job, first_byte);
      parts = ceil_div(row_vecs, row_threads.divisor());
      first_part = first_byte / kVecBytes / row_threads.divisor();
      head_parts = job.head_bytes() / kVecBytes / row_threads.divisor();
    }
    // Finding the rows takes two trips to memory, so a block takes more tasks the shorter they are. A shifted
    // accessor has fewer loads in flight, so its block takes twice as many, unless several could be long and
    // make it finish last. `Runs` is safe from that: a run of n entries is followed by n - 1 empty tasks.
    const int64_t mean = min(segmentation.entries, job.rows.count) / max<int64_t>(segmentation.segments, 1);
    const bool is_balanced = Segmentation::kAreRuns || segmentation.longest() <= kChunk;
    const bool shares_more = !is_aligned && is_balanced && mean < 10;
    const int rounds = (mean < 4 ? 4 : mean < 32 ? 2 : 1) * (shares_more ? 2 : 1);
    chunk_tasks = max<int>(kThreads / row_threads.divisor(), 1);
    tasks = min<int>(max<int>(rounds * kThreads / row_threads.divisor(), 1), kThreads);
    const int64_t task_entries = min<int64_t>(segmentation.longest() + bool(job.base), kMaxTaskEntries);
    capacity = max<int>(min<int64_t>(tasks * task_entries, kMaxTermBytes / term_bytes), 1);
    part_bytes = row_threads.divisor() * kVecBytes;
    prefetches = part_bytes >= kLineBytes && segmentation.entries <= segmentation.segments;

    chunk_tiles = ceil_div(chunks, chunk_tasks);
    tiles = chunk_tiles + ceil_div(segmentation.segments, tasks);
    // Chunks are spread over the first half of the grid. All at the start, their searches would leave DRAM
    // idle; near the end, the long ones would finish alone.
    chunk_tile_spacing = max<int64_t>(tiles / 2 / max<int64_t>(chunk_tiles, 1), 1);
  }

  struct Tile {
    bool of_chunks;
    int64_t first_task;
    int tasks, part;
  };

  __host__ __device__ int64_t blocks() const { return tiles * parts.divisor(); }

  __device__ Tile tile(uint32_t block) const {
    const uint32_t index = parts.div(block), turn = chunk_tile_spacing.div(index);
    const int part = block - index * parts.divisor();
    if (turn < chunk_tiles && turn * chunk_tile_spacing.divisor() == index)
      return {true, int64_t(turn) * chunk_tasks, chunk_tasks, part};
    return {false, (index - min<int64_t>(turn + 1, chunk_tiles)) * tasks, tasks, part};
  }
};

}  // namespace mmops::cuda::reduce_vecs
