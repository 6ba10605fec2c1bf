// The partial results of long segments, and the pass that adds them up. See Note [Long segments].
#pragma once

#include <cub/block/block_reduce.cuh>

#include "cuda/kernels/engines.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pack.cuh"

namespace mmops::cuda {

// The columns of a partial result that one thread adds up: at most a 32-byte sector.
template <class Acc>
struct alignas(lesser<size_t>(8 * sizeof(Acc), kWordBytes)) Strip {
  static constexpr int kColumns = lesser<int>(8, 32 / sizeof(Acc));
  Acc columns[kColumns];
};

// Scratch for a range of columns, stored strip by strip so that the second pass reads along the chunks.
template <class Acc>
struct Partials {
  Chunks chunks;
  Span columns;
  Strip<Acc>* strips;

  __host__ __device__ int64_t strips_per_row() const {
    return ceil_div(columns.size(), Strip<Acc>::kColumns);
  }
  size_t bytes() const { return chunks.count * (strips_per_row() * sizeof(Strip<Acc>) + sizeof(Segment)); }

  __device__ Strip<Acc>& strip(int64_t index, int64_t chunk) const {
    return strips[index * chunks.count + chunk];
  }
  // `column` counts from the start of the range.
  __device__ Acc& at(int64_t chunk, uint64_t column) const {
    return strip(column / Strip<Acc>::kColumns, chunk).columns[column % Strip<Acc>::kColumns];
  }
  __device__ Segment& ending(int64_t chunk) const {
    return reinterpret_cast<Segment*>(&strip(strips_per_row(), 0))[chunk];
  }
};

constexpr int kFinishThreads = 256;
// A thread adds up this many partial results by itself. For more, its whole block helps.
constexpr int kMostSerialPartials = 64;
constexpr int kMostCrowded = kFinishThreads / kMostSerialPartials + 1;
constexpr int kStripsInFlight = 8;

// A thread takes one strip of the long segment that ends in its chunk, if any does.
template <class Reducer>
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ Reduction job, Reducer reducer,
                  Partials<typename Reducer::Acc> partials, Divisor blocks_per_strip) {
  using T = typename Reducer::Element;
  using Sums = Strip<typename Reducer::Acc>;
  using BlockReduce = cub::BlockReduce<Sums, kFinishThreads>;
  __shared__ typename BlockReduce::TempStorage scratch;
  __shared__ int crowded_count;
  __shared__ int64_t crowded_begin[kMostCrowded], crowded_end[kMostCrowded];
  __shared__ Sums crowded_sums[kMostCrowded];

  const uint32_t strip = blocks_per_strip.quotient(blockIdx.x);
  const int64_t chunk = int64_t(blockIdx.x - strip * blocks_per_strip.value()) * kFinishThreads + threadIdx.x;

  const auto merge = [&](Sums a, const Sums& b) {
#pragma unroll
    for (int i = 0; i < Sums::kColumns; ++i) a.columns[i] = reducer.merge(a.columns[i], b.columns[i]);
    return a;
  };
  const auto gather = [&](Span chunks, int step) {
    Sums sums;
#pragma unroll
    for (auto& sum : sums.columns) sum = reducer.identity();
    for (int64_t c = chunks.begin; c < chunks.end; c += kStripsInFlight * step) {
      Sums loaded[kStripsInFlight];
#pragma unroll
      for (int i = 0; i < kStripsInFlight; ++i)
        loaded[i] = partials.strip(strip, lesser(c + i * step, chunks.end - 1));
#pragma unroll
      for (int i = 0; i < kStripsInFlight; ++i)
        if (c + i * step < chunks.end) sums = merge(sums, loaded[i]);
    }
    return sums;
  };

  if (threadIdx.x == 0) crowded_count = 0;
  __syncthreads();
  await_stream();
  const Segment segment = chunk < partials.chunks.count ? partials.ending(chunk) : Segment{};
  const Span chunks = segment.target >= 0 ? partials.chunks.of_segment(segment.span) : Span{};
  // Only faulty offsets, which overlap, can overfill the list.
  const int place = chunks.size() > kMostSerialPartials ? atomicAdd(&crowded_count, 1) : kMostCrowded;
  if (place < kMostCrowded) {
    crowded_begin[place] = chunks.begin;
    crowded_end[place] = chunks.end;
  }
  __syncthreads();
  for (int i = 0; i < lesser(crowded_count, kMostCrowded); ++i) {
    const Sums sums = BlockReduce(scratch).Reduce(
        gather({crowded_begin[i] + threadIdx.x, crowded_end[i]}, kFinishThreads), merge);
    if (threadIdx.x == 0) crowded_sums[i] = sums;
    __syncthreads();
  }
  if (segment.target < 0) return;

  const Sums sums = place < kMostCrowded ? crowded_sums[place] : gather(chunks, 1);
  const int64_t first_column = partials.columns.begin + int64_t(strip) * Sums::kColumns;
  const Row base_row = job.base ? job.base[segment.target] : Row{}, out_row = job.out[segment.target];
  T base[Sums::kColumns] = {};
#pragma unroll
  for (int i = 0; i < Sums::kColumns; ++i)
    if (base_row && first_column + i < partials.columns.end)
      base[i] = load<T>(base_row.at((first_column + i) * sizeof(T)));
#pragma unroll
  for (int i = 0; i < Sums::kColumns; ++i)
    if (first_column + i < partials.columns.end)
      store(out_row.at((first_column + i) * sizeof(T)),
            T(reducer.finish(sums.columns[i], base[i], segment.span.size())));
}

template <class Reducer>
cudaError_t finish_long_segments(const Reduction& job, Reducer reducer,
                                 const Partials<typename Reducer::Acc>& partials, cudaStream_t stream) {
  const int64_t blocks_per_strip = ceil_div(partials.chunks.count, kFinishThreads);
  return launch(finish_kernel<Reducer>, {blocks_per_strip * partials.strips_per_row(), kFinishThreads},
                stream, job, reducer, partials, Divisor(greater<int64_t>(blocks_per_strip, 1)));
}

}  // namespace mmops::cuda
