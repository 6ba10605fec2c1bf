// The partial results of long segments, and the pass that adds them up. See Note [Long segments].
#pragma once

#include <cub/block/block_reduce.cuh>

#include "cuda/kernels/engines.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pack.cuh"

namespace mmops::cuda {

// The shortest power of two for which a float32 partial result is under 2% of its 16-bit rows.
constexpr int kChunk = 128;

// The columns of a partial result that one thread adds up. They hold at least a word of a row.
template <class Acc>
struct alignas(kWordBytes) Strip {
  static constexpr int kColumns = (sizeof(Acc) < 4 ? 1 : 2) * kWordBytes / sizeof(Acc);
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

  // One thread calls this for each chunk. It fills in whatever else the second pass reads.
  __device__ void record(int64_t chunk, const Chunks::Piece& piece) const {
    ending(chunk) = piece.ending();
    if (piece.segment.target < 0) return;
    MMOPS_KEEP_LOOP
    for (uint64_t column = columns.size(); column % Strip<Acc>::kColumns != 0; ++column)
      at(chunk, column) = 0;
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
                  Partials<typename Reducer::Acc> partials) {
  using T = typename Reducer::Element;
  using Sums = Strip<typename Reducer::Acc>;
  using BlockReduce = cub::BlockReduce<Sums, kFinishThreads>;
  __shared__ typename BlockReduce::TempStorage scratch;
  __shared__ int crowded_count;
  __shared__ int64_t crowded_begin[kMostCrowded], crowded_end[kMostCrowded];
  __shared__ Sums crowded_sums[kMostCrowded];

  const int64_t item = int64_t(blockIdx.x) * kFinishThreads + threadIdx.x;
  const int64_t strip = uint64_t(item) / uint64_t(partials.chunks.count),
                chunk = item - strip * partials.chunks.count;

  const auto merge = [&](Sums a, const Sums& b) {
#pragma unroll
    for (int i = 0; i < Sums::kColumns; ++i) a.columns[i] = reducer.merge(a.columns[i], b.columns[i]);
    return a;
  };
  const auto gather = [&](Span strips, int step) {
    Sums sums;
#pragma unroll
    for (auto& sum : sums.columns) sum = reducer.identity();
    for (int64_t c = strips.begin; c < strips.end; c += kStripsInFlight * step) {
      Sums loaded[kStripsInFlight];
#pragma unroll
      for (int i = 0; i < kStripsInFlight; ++i)
        loaded[i] = partials.strips[lesser(c + i * step, strips.end - 1)];
#pragma unroll
      for (int i = 0; i < kStripsInFlight; ++i)
        if (c + i * step < strips.end) sums = merge(sums, loaded[i]);
    }
    return sums;
  };

  if (threadIdx.x == 0) crowded_count = 0;
  __syncthreads();
  await_stream();
  const Segment segment = strip < partials.strips_per_row() ? partials.ending(chunk) : Segment{};
  const Span chunks = segment.target >= 0 ? partials.chunks.of_segment(segment.span) : Span{};
  const Span strips{item - chunk + chunks.begin, item - chunk + chunks.end};
  const int place = chunks.size() > kMostSerialPartials ? atomicAdd(&crowded_count, 1) : kMostCrowded;
  if (place < kMostCrowded) {
    crowded_begin[place] = strips.begin;
    crowded_end[place] = strips.end;
  }
  __syncthreads();
  for (int i = 0; i < crowded_count; ++i) {
    const Sums sums = BlockReduce(scratch).Reduce(
        gather({crowded_begin[i] + threadIdx.x, crowded_end[i]}, kFinishThreads), merge);
    if (threadIdx.x == 0) crowded_sums[i] = sums;
    __syncthreads();
  }
  if (segment.target < 0) return;

  const Sums sums = place < kMostCrowded ? crowded_sums[place] : gather(strips, 1);
  const int64_t first_column = partials.columns.begin + strip * Sums::kColumns;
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
  const int64_t blocks = ceil_div(partials.chunks.count * partials.strips_per_row(), kFinishThreads);
  return launch(finish_kernel<Reducer>, {blocks, kFinishThreads}, stream, job, reducer, partials);
}

}  // namespace mmops::cuda
