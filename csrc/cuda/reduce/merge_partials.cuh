// The row reducer's second pass, which merges partial results. See Note [Long segments].
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/reduce/partials.cuh"

namespace mmops::cuda::merge_partials {

constexpr int kThreads = 256;
constexpr int kStripsInFlight = 8;

// A strip in registers.
template <class Reducer>
struct Partial : Strip<Reducer> {
  __device__ static Partial identity(Reducer reducer) {
    Partial partial;
    for (auto& column : partial.columns) column = reducer.identity();
    return partial;
  }
  __device__ Partial merge(Reducer reducer, Partial next) const {
#pragma unroll
    for (int i = 0; i < this->kColumns; ++i)
      next.columns[i] = reducer.merge(this->columns[i], next.columns[i]);
    return next;
  }
  __device__ auto operator[](int i) const { return this->columns[i]; }
};

// Bytes add up four to a register.
template <>
struct Partial<Sum<uint8_t>> : Vec<uint8_t, kVecBytes> {
  __device__ static Partial identity(Sum<uint8_t>) { return {}; }
  __device__ Partial merge(Sum<uint8_t>, Partial next) const {
    const uint4 a = bits, b = next.bits;
    return {{{__vadd4(a.x, b.x), __vadd4(a.y, b.y), __vadd4(a.z, b.z), __vadd4(a.w, b.w)}}};
  }
};

// A thread to each strip of each chunk. A scan that restarts with every segment leaves the total in its last
// chunk. Of the segments that end in a block, only the first can have begun before it, and all threads help
// to add up that part. Unless kFinishes, the total stays a state, in place of that last chunk's.
template <class Reducer, bool kFinishes>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    kernel(const __grid_constant__ Reduction job, Reducer reducer, Partials<Reducer> partials) {
  using T = typename Reducer::Element;
  using States = Partial<Reducer>;
  constexpr int kColumns = Strip<Reducer>::kColumns;
  struct Run {
    States states;
    bool restarts;
  };
  using BlockReduce = cub::BlockReduce<States, kThreads>;
  using BlockScan = cub::BlockScan<Run, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename BlockReduce::TempStorage reduce_scratch;
  __shared__ typename BlockScan::TempStorage scan_scratch;
  __shared__ int64_t earliest;  // the first item that this block needs

  const int64_t first = int64_t(blockIdx.x) * kThreads, item = first + threadIdx.x;
  const int64_t strip = uint64_t(item) / uint64_t(partials.chunks.count),
                chunk = item - strip * partials.chunks.count;
  const auto merge = [&](const States& a, const States& b) { return a.merge(reducer, b); };
  const auto for_each_column = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      if (const int64_t column = partials.columns.begin + strip * kColumns + i; column < partials.columns.end)
        f(i, column * sizeof(T));
  };

  if (threadIdx.x == 0) earliest = first;
  __syncthreads();
  pdl_wait();
  if (job.only_if.is_false()) return;
  const Segment segment = strip < partials.strips_per_row() ? partials.segment(chunk) : Segment{};
  const Span chunks = segment.target >= 0 ? partials.chunks.of_segment(segment.span) : Span{};
  const bool ends = chunk + 1 == chunks.end;
  if (ends && chunk - chunks.begin > threadIdx.x) earliest = item - (chunk - chunks.begin);
  if (!__syncthreads_or(ends)) return;

  Run run{segment.target >= 0 ? load<States>(partials.strips + item) : States::identity(reducer),
          chunk == chunks.begin};
  T base[kColumns] = {};
  if (kFinishes && ends && job.base) {
    const char* row = job.base[segment.target].data;
    for_each_column([&](int i, int64_t byte) { base[i] = load<T>(row + job.base.inner.offset(byte)); });
  }
  if (earliest < first) {
    States states = States::identity(reducer);
    MMOPS_KEEP_LOOP
    for (int64_t batch = earliest + threadIdx.x; batch < first; batch += kStripsInFlight * kThreads) {
      States loaded[kStripsInFlight];
#pragma unroll
      for (int i = 0; i < kStripsInFlight; ++i)
        loaded[i] = load<States>(partials.strips + min(batch + i * kThreads, first - 1));
#pragma unroll
      for (int i = 0; i < kStripsInFlight; ++i)
        if (batch + i * kThreads < first) states = merge(states, loaded[i]);
    }
    states = BlockReduce(reduce_scratch).Reduce(states, merge);
    if (threadIdx.x == 0) run.states = merge(states, run.states);
  }
  BlockScan(scan_scratch).InclusiveScan(run, run, [&](const Run& a, const Run& b) {
    return b.restarts ? b : Run{merge(a.states, b.states), a.restarts};
  });
  if (!ends) return;
  if constexpr (!kFinishes) return store(partials.strips + item, run.states);

  char* row = job.out[segment.target].data;
  for_each_column([&](int i, int64_t byte) {
    store(row + job.out.inner.offset(byte), T(reducer.finish(run.states[i], base[i], segment.span.size())));
  });
}

template <bool kFinishes = true, class Reducer>
void run(const Reduction& job, Reducer reducer, const Partials<Reducer>& partials, const Context& context) {
  const int64_t blocks = ceil_div(partials.chunks.count * partials.strips_per_row(), kThreads);
  launch(kernel<Reducer, kFinishes>, {blocks, kThreads}, context, job, reducer, partials);
}

}  // namespace mmops::cuda::merge_partials
