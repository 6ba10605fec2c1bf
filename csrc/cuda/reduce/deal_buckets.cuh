// Dealing entries into buckets: count each tile's, scan the counts, place the entries. See Note [Buckets].
//
// A tile's entries for one bucket are a run. The runs are in the order of their tiles, and the entries of a
// run in any order. On an H200, 8 million adds take 199 µs so, and 276 with a stable pass of the sort engine.
#pragma once

#include <cub/block/block_scan.cuh>

#include "common/reduce/add_buckets.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/vec.cuh"

namespace mmops::cuda::deal_buckets {

constexpr int kThreads = 512, kTileEntries = 16 * kThreads;
constexpr int kMaxBuckets = AddBuckets::kMaxBuckets, kCellBits = AddBuckets::kCellBits;

struct alignas(8) Entry {
  int32_t cell;
  float term;
};

struct Deal {
  int tiles, buckets;
  int32_t* cells;    // of each entry, or -1
  int32_t* starts;   // [tiles + 1, buckets]: of each run within its bucket, and last the bucket's size
  int32_t* offsets;  // [buckets + 1]
  Entry* entries;

  __device__ int32_t& start(int tile, int bucket) const { return starts[int64_t(tile) * buckets + bucket]; }

  // The first place from `place` on at which a run of the bucket starts, or the bucket's end.
  __device__ int64_t run_from(int bucket, int64_t place) const {
    const int64_t first = offsets[bucket];
    const int tile = partition_point(0, tiles, [&](int64_t t) { return first + start(t, bucket) < place; });
    return first + start(tile, bucket);
  }
};

// Leaves the sizes of the runs in `starts`.
__global__ void __launch_bounds__(kThreads, kNoSpills)
    count_kernel(const __grid_constant__ Locator<> locator, Deal deal, Faults faults) {
  constexpr int kInFlight = 4;
  __shared__ int32_t counts[kMaxBuckets];
  for (int bucket = threadIdx.x; bucket < deal.buckets; bucket += kThreads) counts[bucket] = 0;
  __syncthreads();
  pdl_wait();
  MMOPS_KEEP_LOOP
  for (int item = threadIdx.x; item < kTileEntries; item += kInFlight * kThreads) {
    const int64_t first = int64_t(blockIdx.x) * kTileEntries + item;
    int64_t cells[kInFlight];
    locator.find(first, kThreads, cells, faults);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      deal.cells[first + i * kThreads] = cells[i];
      if (cells[i] >= 0) atomicAdd(&counts[cells[i] >> kCellBits], 1);
    }
  }
  __syncthreads();
  for (int bucket = threadIdx.x; bucket < deal.buckets; bucket += kThreads)
    deal.start(blockIdx.x, bucket) = counts[bucket];
}

// A lane to a bucket, and a warp to a range of tiles.
constexpr int kScanWarps = 32, kScanThreads = kScanWarps * kWarpSize;

__global__ void __launch_bounds__(kScanThreads, kNoSpills) scan_kernel(Deal deal) {
  __shared__ int32_t sums[kScanWarps][kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize,
            bucket = blockIdx.x * kWarpSize + lane;
  const auto for_each_run = [&](auto f) {
    constexpr int kInFlight = 8;
    const int share = ceil_div(deal.tiles, kScanWarps);
    const int end = bucket < deal.buckets ? min((warp + 1) * share, deal.tiles) : 0;
    MMOPS_KEEP_LOOP
    for (int first = warp * share; first < end; first += kInFlight) {
      int32_t sizes[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sizes[i] = first + i < end ? deal.start(first + i, bucket) : 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (first + i < end) f(first + i, sizes[i]);
    }
  };

  pdl_wait();
  int32_t own = 0, start = 0;
  for_each_run([&](int, int32_t size) { own += size; });
  sums[warp][lane] = own;
  __syncthreads();
  for (int earlier = 0; earlier < warp; ++earlier) start += sums[earlier][lane];
  for_each_run([&](int tile, int32_t size) { deal.start(tile, bucket) = start, start += size; });
  if (warp == kScanWarps - 1 && bucket < deal.buckets) deal.start(deal.tiles, bucket) = start;
}

// Gathers the tile's runs on chip, so that each leaves in one piece.
template <class T>
__global__ void __launch_bounds__(kThreads, kNoSpills)
    place_kernel(const __grid_constant__ Rows values, Deal deal) {
  constexpr int kOwnBuckets = kMaxBuckets / kThreads, kInFlight = 8;
  using BlockScan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ BlockScan::TempStorage scratch[2];
  __shared__ int32_t cursors[kMaxBuckets], to_global[kMaxBuckets];
  extern __shared__ uint4 shared_memory[];
  Entry* gathered = reinterpret_cast<Entry*>(shared_memory);

  pdl_wait();
  int32_t starts[kOwnBuckets] = {}, in_tile[kOwnBuckets] = {}, offsets[kOwnBuckets] = {}, size, total;
  const auto for_each_bucket = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kOwnBuckets; ++i)
      if (const int bucket = threadIdx.x * kOwnBuckets + i; bucket < deal.buckets) f(i, bucket);
  };
  for_each_bucket([&](int i, int bucket) {
    starts[i] = deal.start(blockIdx.x, bucket);
    in_tile[i] = deal.start(blockIdx.x + 1, bucket) - starts[i];
    offsets[i] = deal.start(deal.tiles, bucket);
  });
  BlockScan(scratch[0]).ExclusiveSum(in_tile, in_tile, size);
  BlockScan(scratch[1]).ExclusiveSum(offsets, offsets, total);
  for_each_bucket([&](int i, int bucket) {
    cursors[bucket] = in_tile[i];
    to_global[bucket] = offsets[i] + starts[i] - in_tile[i];
    if (blockIdx.x == 0) deal.offsets[bucket] = offsets[i];
  });
  if (blockIdx.x == 0 && threadIdx.x == 0) deal.offsets[deal.buckets] = total;
  __syncthreads();

  MMOPS_KEEP_LOOP
  for (int item = threadIdx.x; item < kTileEntries; item += kInFlight * kThreads) {
    int32_t cells[kInFlight];
    Vec<T, 1> terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t entry = int64_t(blockIdx.x) * kTileEntries + item + i * kThreads;
      cells[i] = load<int32_t, /*kStreams=*/true>(deal.cells + entry);
      terms[i] = Vec<T, 1>::load_from(values[min(entry, values.count - 1)].data);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (cells[i] >= 0) gathered[atomicAdd(&cursors[cells[i] >> kCellBits], 1)] = {cells[i], terms[i][0]};
  }
  __syncthreads();
#pragma unroll 4
  for (int rank = threadIdx.x; rank < size; rank += kThreads) {
    const Entry entry = gathered[rank];
    deal.entries[to_global[entry.cell >> kCellBits] + rank] = entry;
  }
}

// A deal, with the memory that it is in.
class Dealt : public Deal {
 public:
  Dealt(const AddBuckets& job, const Context& context)
      : Deal{int(ceil_div(job.locator.entries, kTileEntries)), int(ceil_div(job.locator.cells, job.kCells))},
        entries_(context.scratch(job.locator.entries * sizeof(Entry))),
        tables_(context.scratch((int64_t(tiles + 2) * buckets + 1) * sizeof(int32_t))) {
    const auto located = context.scratch(int64_t(tiles) * kTileEntries * sizeof(int32_t));
    cells = static_cast<int32_t*>(located.get());
    entries = static_cast<Entry*>(entries_.get());
    offsets = static_cast<int32_t*>(tables_.get());
    starts = offsets + buckets + 1;

    const Deal& deal = *this;
    launch(count_kernel, {tiles, kThreads}, context, job.locator, deal, context.faults);
    launch(scan_kernel, {ceil_div(buckets, kWarpSize), kScanThreads}, context, deal);
    visit_float(job.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      if constexpr (kIsModelFloat<T>) {
        allow_shared_bytes(place_kernel<T>, kTileEntries * sizeof(Entry), context);
        launch(place_kernel<T>, {tiles, kThreads, kTileEntries * sizeof(Entry)}, context, job.values, deal);
      }
    });
  }

 private:
  Context::Scratch entries_, tables_;
};

}  // namespace mmops::cuda::deal_buckets
