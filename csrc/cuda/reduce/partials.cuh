// Where the partial results of long segments are kept. See Note [Long segments].
#pragma once

#include "common/reduce/chunks.h"
#include "cuda/primitives/vec.cuh"
#include "cuda/reduce/policy.cuh"

namespace mmops::cuda {

// The columns of a partial result that one thread merges: 32 bytes of states, and at least a vector of a row.
template <class Reducer>
struct alignas(kVecBytes) Strip {
  using State = typename Reducer::State;
  static constexpr int kColumns =
      max<int>(kVecBytes / sizeof(typename Reducer::Element), sizeof(State) < 4 ? 0 : 32 / sizeof(State));
  State columns[kColumns];
};

// Scratch for a range of columns, stored strip by strip so that the second pass reads along the chunks.
template <class Reducer>
struct Partials {
  Chunks chunks;
  Span columns;
  Strip<Reducer>* strips;

  __host__ __device__ int64_t strips_per_row() const {
    return ceil_div(columns.size(), Strip<Reducer>::kColumns);
  }
  size_t bytes() const {
    return chunks.count * (strips_per_row() * sizeof(Strip<Reducer>) + sizeof(Segment));
  }

  __device__ Strip<Reducer>& strip(int64_t index, int64_t chunk) const {
    return strips[index * chunks.count + chunk];
  }
  // `column` counts from the start of the range.
  __device__ typename Reducer::State& at(int64_t chunk, uint64_t column) const {
    return strip(column / Strip<Reducer>::kColumns, chunk).columns[column % Strip<Reducer>::kColumns];
  }
  __device__ Segment& segment(int64_t chunk) const {
    return reinterpret_cast<Segment*>(&strip(strips_per_row(), 0))[chunk];
  }

  // One thread calls this for each chunk. It notes the chunk's segment, and pads its last strip.
  __device__ void record(int64_t chunk, const Chunks::Piece& piece) const {
    segment(chunk) = piece.segment;
    if (piece.segment.target < 0) return;
    MMOPS_KEEP_LOOP
    for (uint64_t column = columns.size(); column % Strip<Reducer>::kColumns != 0; ++column)
      at(chunk, column) = {};
  }
};

}  // namespace mmops::cuda
