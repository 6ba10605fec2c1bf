// One pass over a wide matrix, for the products that have a side as short as LoRA's rank.
//
// Note [Sweeps]
// Those products are bound by memory, so a pass does all of them that it can. With `wide` of T x C, `thin` of
// T x R and `factor` of R x C, it may
//
//   shrink:     wide @ factor.T, which sums over the columns;
//   correlate:  thin.T @ wide, which sums over the rows, and is a factor's gradient;
//   expand:     thin @ factor, which is wide.
//
// A block takes a band of rows and a strip of columns. Each of its warps keeps 32 columns of the factor, and
// of its gradient, in registers, and walks down the band. So a shrunk matrix comes in a part for each strip,
// and a gradient in a part for each band. Their readers add the parts up, in order: there are no atomics.
#pragma once

#include "cuda/lora/parts.cuh"

namespace mmops::cuda::lora {

constexpr int kThreads = kStripColumns / kFragmentColumns * kWarpSize, kWarps = kThreads / kWarpSize;
static_assert(kTileRanks == kFragmentRows && kChunkRows * kTileRanks == kThreads);

struct Sweep {
  int64_t rows;
  int columns, rank;
  Tiling tiling;
  WideRows wide;    // an expansion that does nothing else is added to these
  Dropout dropout;  // of `wide`, and of the expansion
  Factor factor;
  Parts thin;
  float scale;  // of the shrunk matrix, or of the expansion

  Parts shrunk;       // one of `[rows, rank]` for each strip, as `thin` has them
  Parts correlation;  // one for each band
  WideRows expansion;
  float* thin_sum;  // null, or where the sum of `thin` is wanted
};

// What a sweep computes, and for how many tiles of ranks in each block. Those are a group. Each group reads
// `wide` again, and an expansion must have all the ranks in one.
template <bool kShrinks_, bool kCorrelates_, bool kExpands_, int kTiles_>
struct Roles {
  static constexpr bool kShrinks = kShrinks_, kCorrelates = kCorrelates_, kExpands = kExpands_;
  static constexpr int kTiles = kTiles_;
};

template <int kTiles, class F>
__device__ __forceinline__ void for_each_tile(F f) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) f(tile);
}

// A block's share of a sweep, and this warp's columns in it.
struct Share {
  int strip, band, first_rank, row_count, first_column;
  int64_t first_row;

  __device__ Share(const Sweep& sweep, int tiles) {
    const Tiling& tiling = sweep.tiling;
    const int place = tiling.by_groups.div(blockIdx.x);
    first_rank = (blockIdx.x - place * tiling.by_groups.divisor()) * tiles * kTileRanks;
    band = tiling.by_strips.div(place);
    strip = place - band * tiling.strips();
    first_row = int64_t(band) * tiling.band_rows;
    row_count = min<int64_t>(tiling.band_rows, sweep.rows - first_row);
    first_column = strip * kStripColumns + threadIdx.x / kWarpSize * kFragmentColumns;
  }
};

// The band's rows of `thin`, summed and rounded, in shared memory.
template <class T, int kTiles>
class ThinBand {
 public:
  __device__ void fill(const Sweep& sweep, const Share& share) {
    constexpr int kPerRow = kTiles * kTileRanks / LowRank::kRankMultiple;
    for (int i = threadIdx.x; i < ceil_div(share.row_count, kChunkRows) * kChunkRows * kPerRow;
         i += kThreads) {
      const int row = i / kPerRow, rank = i % kPerRow * LowRank::kRankMultiple;
      float4 sum{};
      if (row < share.row_count && share.first_rank + rank < sweep.rank) {
        const int64_t offset = (share.first_row + row) * sweep.rank + share.first_rank + rank;
        sum = sweep.thin.sum<kThinPartsInFlight>(offset);
        if (sweep.thin_sum && share.strip == 0) store(sweep.thin_sum + offset, sum);
      }
      const float sums[] = {sum.x, sum.y, sum.z, sum.w};
      *reinterpret_cast<uint2*>(&values_[rank / kTileRanks][row][rank % kTileRanks]) =
          Vec<T, 4>::of([&](int e) { return sums[e]; }).bits;
    }
    __syncthreads();
  }

  // 16 rows of a tile, as the first operand of `mma`.
  template <bool kTransposes>
  __device__ uint4 square(int tile, int row) const {
    const int lane = threadIdx.x % kWarpSize, matrix = lane / 8;
    const int row_half = kTransposes ? matrix / 2 : matrix % 2,
              rank_half = kTransposes ? matrix % 2 : matrix / 2;
    return load_matrices<kTransposes>(
        shared_address(&values_[tile][row + row_half * 8 + lane % 8][rank_half * 8]));
  }

 private:
  __align__(kVecBytes) uint16_t values_[kTiles][kMaxBandRows][kTileRanks];
};

// Adds up the warps' shares of a chunk of the shrunk matrix, in shared memory.
class ShrunkChunk {
 public:
  template <class T>
  __device__ void write(const Chunk& wide, const Fragment& factor, const Sweep& sweep, const Share& share,
                        int first_row, int tile) {
    if (first_row > 0 || tile > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * Chunk::kSteps; ++i)
      reinterpret_cast<float4*>(sums_[threadIdx.x / kWarpSize])[i * kWarpSize + threadIdx.x % kWarpSize] =
          dot_products<T>(wide.steps[i / 2], factor, i % 2);
    __syncthreads();

    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += sums_[warp][threadIdx.x];
    const int element = threadIdx.x % 4, lane = threadIdx.x / 4 % kWarpSize, i = threadIdx.x / 4 / kWarpSize;
    const int row = first_row + i / 2 * kFragmentRows + element / 2 * 8 + lane / 4;
    const int rank = share.first_rank + tile * kTileRanks + i % 2 * 8 + lane % 4 * 2 + element % 2;
    if (row < share.row_count && rank < sweep.rank)
      sweep.shrunk.data[share.strip * sweep.shrunk.size + (share.first_row + row) * sweep.rank + rank] =
          sweep.scale * sum;
  }

 private:
  __align__(kVecBytes) float sums_[kWarps][kThreads];
};

template <int kTiles>
__device__ void write_correlation(const WideSums (&sums)[kTiles], const Sweep& sweep, const Share& share) {
  if (share.first_column >= sweep.columns) return;
  const int first = share.first_column / kFragmentColumns * sweep.tiling.by_groups.divisor() * kTiles +
                    share.first_rank / kTileRanks;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
    write_sums(sweep.correlation.data + share.band * sweep.correlation.size + (first + tile) * kSumsSize,
               sums[tile]);
}

// A block's shared memory has those of the two that it needs.
template <class T, class Does>
struct SharedLayout {
  static constexpr int kThin = Does::kShrinks ? sizeof(ShrunkChunk) : 0;
  static constexpr int kBytes =
      kThin + (Does::kCorrelates || Does::kExpands ? sizeof(ThinBand<T, Does::kTiles>) : 0);
};

// A sweep that shrinks is the first of its job. Any other follows one, and so may read the job's own inputs
// while that still runs: see `pdl_wait_then_launch`.
template <class T, class Does, bool kDrops>
__global__ void __launch_bounds__(kThreads, kNoSpills) sweep_kernel(const __grid_constant__ Sweep sweep) {
#if __CUDA_ARCH__ >= 800
  constexpr int kTiles = Does::kTiles;
  extern __shared__ __align__(kVecBytes) char shared[];
  auto& shrunk = *reinterpret_cast<ShrunkChunk*>(shared);
  auto& thin = *reinterpret_cast<ThinBand<T, kTiles>*>(shared + SharedLayout<T, Does>::kThin);
  const Share share(sweep, kTiles);
  const LaneRows wide(sweep.wide, share.first_row, share.row_count, share.first_column, sweep.columns);
  const LaneRows expansion(sweep.expansion, share.first_row, share.row_count, share.first_column,
                           sweep.columns);

  // Only forward has an addend, and only backward drops from an expansion.
  constexpr bool kReads = Does::kShrinks || Does::kCorrelates || !kDrops;
  const auto read_chunk = [&](int row) { return kReads ? wide.read(row) : Chunk{}; };

  if constexpr (Does::kShrinks) pdl_wait_then_launch();
  Chunk next = read_chunk(0);
  const uint64_t key = kDrops ? *sweep.dropout.seed : 0;
  FactorTile<T> unrounded[kTiles];
  if constexpr (Does::kShrinks || Does::kExpands)
    for_each_tile<kTiles>([&](int tile) {
      unrounded[tile].read(sweep.factor, share.first_rank + tile * kTileRanks, sweep.rank, share.first_column,
                           sweep.columns);
    });
  Fragment factor[kTiles];
  const auto round_factor = [&] {
    for_each_tile<kTiles>(
        [&](int tile) { factor[tile] = unrounded[tile].rounded(/*transposes=*/Does::kExpands); });
  };
  if constexpr (Does::kExpands) round_factor();
  if constexpr (!Does::kShrinks) pdl_wait_then_launch();
  if constexpr (Does::kCorrelates || Does::kExpands) thin.fill(sweep, share);
  if constexpr (Does::kShrinks) round_factor();

  // For the next chunk beside this one's work. Without it, ptxas would spill.
  constexpr bool kHasRoom = kArchitecture != 100 || !(kDrops && Does::kCorrelates && Does::kExpands);
  WideSums correlation[kTiles];
  MMOPS_KEEP_LOOP
  for (int first_row = 0; first_row < share.row_count; first_row += kChunkRows) {
    Chunk chunk = next, results{};
    if constexpr (kHasRoom) next = read_chunk(first_row + kChunkRows);
#pragma unroll
    for (int step = 0; step < Chunk::kSteps; ++step) {
      const int row = first_row + step * kFragmentRows;
      Fragment &input = chunk.steps[step], &result = results.steps[step];
      if constexpr (Does::kExpands) {
        WideSums sums;
        for_each_tile<kTiles>(
            [&](int tile) { sums.add_product<T>(thin.template square<false>(tile, row), factor[tile]); });
        result = sums.added_to<T>(Does::kCorrelates ? Fragment{} : input, sweep.scale);
      }
      if constexpr (kDrops) {
        const Fragment kept =
            kept_bits(key, sweep.dropout.threshold, share.first_row + row, share.first_column);
        input &= kept;
        result &= kept;
      }
      if constexpr (Does::kCorrelates) {
        const Fragment transposed = input.transposed();
        for_each_tile<kTiles>([&](int tile) {
          correlation[tile].template add_product<T>(thin.template square<true>(tile, row), transposed);
        });
      }
    }
    if constexpr (!kHasRoom) next = read_chunk(first_row + kChunkRows);
    if constexpr (Does::kExpands) expansion.write(first_row, results);
    if constexpr (Does::kShrinks)
      for_each_tile<kTiles>(
          [&](int tile) { shrunk.write<T>(chunk, factor[tile], sweep, share, first_row, tile); });
  }
  if constexpr (Does::kCorrelates) write_correlation(correlation, sweep, share);
#endif
}

}  // namespace mmops::cuda::lora
