// How reduce_words.cuh shares tasks and columns among its blocks.
#pragma once

#include "cuda/kernels/partials.cuh"

namespace mmops::cuda::reduce_words {

// Phases wait for their slowest warp. On an H100, two warps a block gain 3 points of copy speed over four.
constexpr int kThreads = 64;
constexpr int kMostTaskEntries = 2 * kChunk;
constexpr int kMostTermBytes = 8 << 10;  // of a block's shared memory

// A block takes some tasks, and one part of their columns, which is `lanes` threads wide.
struct Tiling {
  Divisor lanes, parts;
  int tasks, chunk_tasks;
  int capacity;  // the terms that shared memory holds
  int part_bytes;
  // With about one row to a task, a thread has too few loads to keep DRAM busy, and prefetching gains 6
  // points of copy speed on an H100. With more rows it loses 3 to 12.
  bool prefetches;
  int64_t chunk_tiles, tiles;
  Divisor chunk_tile_spacing;

  template <class Segmentation>
  Tiling(const Segmentation& segmentation, const Reduction& job, int64_t chunks, int64_t row_lanes,
         int term_bytes, bool is_aligned) {
    constexpr int kMostLanes = 64, kLineLanes = 8;
    parts = greater<int64_t>(ceil_div(row_lanes, kMostLanes), 1);
    lanes = parts.value() == 1 ? greater<int64_t>(row_lanes, 1)
                               : ceil_div(row_lanes, parts.value() * int64_t(kLineLanes)) * kLineLanes;
    // Finding the rows takes two trips to memory. Tasks with few rows share those with more of their kind.
    // Shifted lanes have less in flight, and share twice as much, unless several long tasks could make a
    // block finish alone. Runs cannot: a long one is followed by as many empty tasks.
    const int64_t mean =
        lesser(segmentation.entries, job.rows.count) / greater<int64_t>(segmentation.segments, 1);
    const bool is_balanced = Segmentation::kAreRuns || segmentation.longest() <= kChunk;
    const bool shares_more = !is_aligned && is_balanced && mean < 10;
    const int rounds = (mean < 4 ? 4 : mean < 32 ? 2 : 1) * (shares_more ? 2 : 1);
    chunk_tasks = greater<int>(kThreads / lanes.value(), 1);
    tasks = lesser<int>(greater<int>(rounds * kThreads / lanes.value(), 1), kThreads);
    const int64_t task_entries = lesser<int64_t>(segmentation.longest() + bool(job.base), kMostTaskEntries);
    capacity = greater<int>(lesser<int64_t>(tasks * task_entries, kMostTermBytes / term_bytes), 1);
    part_bytes = lanes.value() * kWordBytes;
    prefetches = part_bytes >= kLineBytes && segmentation.entries <= segmentation.segments;

    chunk_tiles = ceil_div(chunks, chunk_tasks);
    tiles = chunk_tiles + ceil_div(segmentation.segments, tasks);
    // Chunks are spread over the first half of the grid. All at the start, their searches would leave DRAM
    // idle; near the end, the long ones would finish alone.
    chunk_tile_spacing = greater<int64_t>(tiles / 2 / greater<int64_t>(chunk_tiles, 1), 1);
  }

  struct Tile {
    bool of_chunks;
    int64_t first_task;
    int tasks, part;
  };

  __device__ Tile tile() const {
    const uint32_t index = parts.quotient(blockIdx.x), turn = chunk_tile_spacing.quotient(index);
    const int part = blockIdx.x - index * parts.value();
    if (turn < chunk_tiles && turn * chunk_tile_spacing.value() == index)
      return {true, int64_t(turn) * chunk_tasks, chunk_tasks, part};
    return {false, (index - lesser<int64_t>(turn + 1, chunk_tiles)) * tasks, tasks, part};
  }
};

}  // namespace mmops::cuda::reduce_words
