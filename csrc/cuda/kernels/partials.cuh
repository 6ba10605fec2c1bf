// Where the partial results of long segments are kept. See Note [Long segments].
#pragma once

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
  __device__ Segment& segment(int64_t chunk) const {
    return reinterpret_cast<Segment*>(&strip(strips_per_row(), 0))[chunk];
  }

  // One thread calls this for each chunk. It fills in whatever else the second pass reads.
  __device__ void record(int64_t chunk, const Chunks::Piece& piece) const {
    segment(chunk) = piece.segment;
    if (piece.segment.target < 0) return;
    MMOPS_KEEP_LOOP
    for (uint64_t column = columns.size(); column % Strip<Acc>::kColumns != 0; ++column)
      at(chunk, column) = 0;
  }
};

}  // namespace mmops::cuda
