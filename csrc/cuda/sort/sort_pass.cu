// One stable counting pass: count the digits of each tile, scan the counts, place the entries.
//
// CUB's device sort takes six or more launches and memsets, and separate kernels before and after it to
// map labels and to write a plan. A routing plan is launch-bound, and takes two launches here. On an H100 CUB
// was no faster with 4 million keys, and 5% faster with 8 million.
#include <cub/block/block_scan.cuh>

#include "common/sort/sort_pass.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/sort/policy.h"

namespace mmops::cuda {
namespace {

constexpr int kThreads = kMaxBins;  // a thread to a bin
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kMaxItems = 8;  // of a thread
// Up to this many tiles, each block adds up the others' counts itself, which is cheaper than a launch.
constexpr int kMaxUnscannedTiles = 32;
constexpr int kFewKeys = 64;

using BlockScan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// A count for each tile and bin, laid out to suit whichever kernel sums along the tiles.
struct Counts {
  int32_t* data;
  int items, tiles, bins;

  __host__ __device__ bool is_scanned() const { return tiles > kMaxUnscannedTiles; }
  __device__ int32_t& at(int tile, int bin) const {
    return is_scanned() ? data[int64_t(bin) * tiles + tile] : data[tile * bins + bin];
  }
  __device__ int32_t& total(int bin) const { return data[int64_t(bins) * tiles + bin]; }
};

// Chooses the number of tiles. A block's time grows with its items per thread, so a short sort is spread out:
// over one tile if it fits, over kMaxUnscannedTiles if those are at most half full, and otherwise over at
// least as many as run at once.
Counts counts_of(const SortPass& pass, const sort_pass::Policy& policy) {
  const int64_t rows = max<int64_t>(ceil_div(pass.labels.count, kThreads), 1);
  const bool needs_no_scan = rows <= kMaxUnscannedTiles * kMaxItems / 2;
  const int spread = rows <= kMaxItems ? 1 : needs_no_scan ? kMaxUnscannedTiles : policy.resident_tiles;
  const int items = min<int64_t>(ceil_div(rows, spread), kMaxItems);
  return {nullptr, items, int(ceil_div(rows, items)), pass.bins()};
}

// A thread's entries. A warp holds consecutive ones, a lane to an entry, so that ranking in order is stable.
struct Items {
  uint64_t entries[kMaxItems];
  int valid;
  int64_t worst = INT64_MIN;  // the greatest severity of a label

  __device__ Items(const SortPass& pass, int items) {
    const int lane = threadIdx.x % kWarpSize;
    const int64_t first = (int64_t(blockIdx.x) * kThreads + threadIdx.x - lane) * items + lane;
    valid = min<int64_t>(max<int64_t>(ceil_div(pass.labels.count - first, kWarpSize), 0), items);
    if (pass.input) {
      for_each([&](int i) { entries[i] = pass.input[first + i * kWarpSize]; });
      return;
    }
    int64_t labels[kMaxItems];
    pass.labels.visit([&](auto type) {
      using Bits = typename decltype(type)::type;
      Bits bits[kMaxItems];
      for_each([&](int i) { bits[i] = pass.labels.load<Bits>(first + i * kWarpSize); });
      for_each([&](int i) { labels[i] = pass.labels.decode(bits[i]); });
    });
    for_each([&](int i) {
      entries[i] = pass.format.pack(pass.key_of(labels[i]), first + i * kWarpSize);
      worst = max(worst, pass.severity(labels[i]));
    });
  }

  template <class F>
  __device__ void for_each(F f) const {
#pragma unroll
    for (int i = 0; i < kMaxItems; ++i)
      if (i < valid) f(i);
  }
};

__global__ void __launch_bounds__(kThreads)
    count_kernel(const __grid_constant__ SortPass pass, Counts counts) {
  __shared__ int32_t histogram[kMaxBins];
  histogram[threadIdx.x] = 0;
  pdl_wait();
  if (pass.only_if.is_false()) return;
  const Items items(pass, counts.items);
  __syncthreads();
  items.for_each([&](int i) { atomicAdd(&histogram[pass.digit(items.entries[i])], 1); });
  __syncthreads();
  if (threadIdx.x < counts.bins) counts.at(blockIdx.x, threadIdx.x) = histogram[threadIdx.x];
}

// A block to a bin: each count becomes the sum of those in the tiles before it.
__global__ void __launch_bounds__(kThreads) scan_kernel(Counts counts, Condition only_if) {
  __shared__ BlockScan::TempStorage scratch;
  pdl_wait();
  if (only_if.is_false()) return;
  int32_t carried = 0;
  for (int first = 0; first < counts.tiles; first += kThreads) {
    const int tile = first + threadIdx.x;
    int32_t before, sum;
    BlockScan(scratch).ExclusiveSum(tile < counts.tiles ? counts.at(tile, blockIdx.x) : 0, before, sum);
    if (tile < counts.tiles) counts.at(tile, blockIdx.x) = carried + before;
    carried += sum;
    __syncthreads();
  }
  if (threadIdx.x == 0) counts.total(blockIdx.x) = carried;
}

// The lanes of this warp that are active and hold the same digit. One ballot a bit is quicker than
// match.any, whose time grows with the number of distinct values.
__device__ unsigned peers_of(int digit, int bits, bool active) {
  unsigned peers = __ballot_sync(kFullWarp, active);
#pragma unroll
  for (int bit = 0; bit < kMaxDigitBits; ++bit) {
    if (bit % 3 == 0 && bit >= bits) break;  // a test costs as much as a ballot
    const int ones_if_set = digit << (31 - bit) >> 31;
    peers &= ~(__ballot_sync(kFullWarp, ones_if_set) ^ ones_if_set);
  }
  return peers;
}

__global__ void __launch_bounds__(kThreads, 2)
    place_kernel(const __grid_constant__ SortPass pass, Counts counts, Faults faults) {
  __shared__ union {
    uint16_t warp_counts[kWarps][kMaxBins];
    uint64_t sorted[kThreads * kMaxItems];
  } tile;
  __shared__ int32_t to_global[kMaxBins];  // from a rank within the tile to the final one
  __shared__ BlockScan::TempStorage scratch[2];
  const int bin = threadIdx.x, warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const bool owns_bin = bin < counts.bins;

  for (int b = lane; b < counts.bins; b += kWarpSize) tile.warp_counts[warp][b] = 0;
  pdl_wait();
  if (pass.only_if.is_false()) return;

  // This bin's entries in earlier tiles, and in all of them.
  int32_t earlier = 0, total = 0;
  const Items items(pass, counts.items);
  if (owns_bin && counts.is_scanned()) {
    earlier = counts.at(blockIdx.x, bin);
    total = counts.total(bin);
  } else if (owns_bin && counts.tiles > 1) {
#pragma unroll 8
    for (int t = 0; t < counts.tiles; ++t) {
      const int32_t count = counts.at(t, bin);
      earlier += t < blockIdx.x ? count : 0;
      total += count;
    }
  }
  pass.check_label(pass.severity(items.worst), faults);

  // Rank each entry among those of its warp and bin.
  int ranks[kMaxItems];
#pragma unroll
  for (int i = 0; i < kMaxItems; ++i) {
    if (i == counts.items) break;
    const bool active = i < items.valid;
    const int digit = active ? pass.digit(items.entries[i]) : 0;
    const unsigned peers = peers_of(digit, pass.bits, active);
    const int before = __popc(peers & ((1u << lane) - 1));
    __syncwarp();
    ranks[i] = tile.warp_counts[warp][digit] + before;
    __syncwarp();
    if (active && before == 0) tile.warp_counts[warp][digit] = ranks[i] + __popc(peers);
  }
  __syncthreads();

  // Turn the warps' counts into their starts within the tile.
  int32_t here = 0, local_begin, global_begin;
  if (owns_bin)
    for (int w = 0; w < kWarps; ++w) here += tile.warp_counts[w][bin];
  BlockScan(scratch[0]).ExclusiveSum(here, local_begin);
  BlockScan(scratch[1]).ExclusiveSum(counts.tiles > 1 ? total : here, global_begin);
  if (owns_bin) {
    to_global[bin] = global_begin + earlier - local_begin;
    for (int w = 0; w < kWarps; ++w) {
      const int count = tile.warp_counts[w][bin];
      tile.warp_counts[w][bin] = local_begin;
      local_begin += count;
    }
    if (blockIdx.x == 0) pass.write_bin(bin, global_begin, faults);
  }
  __syncthreads();

  items.for_each([&](int i) { ranks[i] += tile.warp_counts[warp][pass.digit(items.entries[i])]; });
  if (pass.slot)
    items.for_each([&](int i) {
      pass.write_slot(items.entries[i], to_global[pass.digit(items.entries[i])] + ranks[i]);
    });
  if (!pass.source && !pass.entries) return;

  // Sort the tile on chip, so that each bin leaves in one run.
  __syncthreads();
  items.for_each([&](int i) { tile.sorted[ranks[i]] = items.entries[i]; });
  __syncthreads();
  const int64_t whole = kThreads * counts.items;
  const int size = min(pass.labels.count - blockIdx.x * whole, whole);
  const auto for_each_sorted = [&](auto write) {
#pragma unroll
    for (int i = 0; i < kMaxItems; ++i)
      if (const int rank = i * kThreads + threadIdx.x; rank < size)
        write(tile.sorted[rank], to_global[pass.digit(tile.sorted[rank])] + rank);
  };
  if (pass.source) for_each_sorted([&](uint64_t entry, int32_t rank) { pass.write_source(entry, rank); });
  if (pass.entries) for_each_sorted([&](uint64_t entry, int32_t rank) { pass.entries[rank] = entry; });
}

// For the few keys of a decoding step, where all that counts is the latency: a rank is a count of smaller
// entries.
__global__ void __launch_bounds__(kThreads)
    few_keys_kernel(const __grid_constant__ SortPass pass, Faults faults) {
  __shared__ int digits[kFewKeys];
  const int i = threadIdx.x, count = pass.labels.count;
  pdl_wait();
  uint64_t entry = 0;
  if (i < count) {
    const int64_t label = pass.labels[i];
    pass.check_label(label, faults);
    entry = pass.format.pack(pass.key_of(label), i);
    digits[i] = pass.digit(entry);
  }
  __syncthreads();
  int rank = 0, bin_begin = 0;
#pragma unroll 8
  for (int j = 0; j < count; ++j) {
    rank += digits[j] < pass.digit(entry) + (j < i);
    bin_begin += digits[j] < i;
  }
  if (i < pass.bins()) pass.write_bin(i, bin_begin, faults);
  if (i < count && pass.slot) pass.write_slot(entry, rank);
  if (i < count && pass.source) pass.write_source(entry, rank);
}

}  // namespace

void run(const SortPass& pass, const Context& context) {
  if (pass.labels.count <= kFewKeys && !pass.input && !pass.entries)
    return launch(few_keys_kernel, {1, max(pass.bins(), kFewKeys)}, context, pass, context.faults);
  Counts counts = counts_of(pass, sort_pass::policy_for(context.device));
  const auto scratch =
      context.scratch(counts.tiles == 1 ? 0 : size_t(counts.tiles + 1) * counts.bins * sizeof(int32_t));
  counts.data = static_cast<int32_t*>(scratch.get());
  const LaunchShape tiles{counts.tiles, kThreads};
  if (counts.tiles > 1) launch(count_kernel, tiles, context, pass, counts);
  if (counts.is_scanned()) launch(scan_kernel, {counts.bins, kThreads}, context, counts, pass.only_if);
  launch(place_kernel, tiles, context, pass, counts, context.faults);
}

}  // namespace mmops::cuda
