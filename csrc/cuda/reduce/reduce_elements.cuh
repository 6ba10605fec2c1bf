// The row reducer for rows that are strided or very short: a thread to a few columns of each task, which
// looks up its own entries. A task is a short segment, or one piece of a long one: see Note [Long segments].
#pragma once

#include "common/map/index_steps.h"
#include "common/reduce/runs.h"
#include "cuda/reduce/partials.cuh"

namespace mmops::cuda::reduce_elements {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 4;

// A thread's columns: kVecs vectors of kVecSize elements, each of which is contiguous and aligned.
template <int kVecSize_, int kVecs_>
struct Shape {
  static constexpr int kVecSize = kVecSize_, kVecs = kVecs_;
};

// A task has `row_threads` threads, and at least one: rows of no width still have their indices checked.
template <class Segmentation, class Reducer, class Shape>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    kernel(const __grid_constant__ Segmentation segmentation, const __grid_constant__ Reduction job,
           Reducer reducer, const __grid_constant__ Partials<Reducer> partials, int64_t row_threads,
           Faults faults) {
  using T = typename Reducer::Element;
  using Acc = typename Reducer::Value;
  using Elements = Vec<T, Shape::kVecSize>;
  constexpr int kVecs = Shape::kVecs;
  const uint64_t item = uint64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t task = row_threads > 1 ? item / row_threads : item, row_thread = item - task * row_threads;
  const bool is_chunk = task < partials.chunks.count, has_weights = Segmentation::kHasWeights && job.weights;
  const auto column_of = [&](int p) { return (row_thread + p * row_threads) * Shape::kVecSize; };
  const auto byte_of = [&](int p) { return (partials.columns.begin + column_of(p)) * sizeof(T); };
  const auto address = [&](const Rows& of, int64_t row, int p) {
    return of[row].data + of.inner.offset(byte_of(p));
  };
  const auto for_each_vec = [&](auto f) {
#pragma unroll
    for (int p = 0; p < kVecs; ++p)
      if (column_of(p) < partials.columns.size()) f(p);
  };
  // With several heads, the shape keeps a thread within one.
  const int64_t head = Segmentation::kHasHeads && job.heads > 1 ? byte_of(0) / job.head_bytes() : 0;
  int64_t offsets[kVecs] = {};
  for_each_vec([&](int p) { offsets[p] = job.rows.inner.offset(byte_of(p)); });

  pdl_wait();
  if (task - partials.chunks.count >= segmentation.segments || job.only_if.is_false()) return;
  const Chunks::Piece piece = is_chunk
                                  ? partials.chunks.piece(segmentation, task, faults)
                                  : partials.chunks.whole(segmentation, task - partials.chunks.count, faults);
  if (is_chunk && row_thread == 0) partials.record(task, piece);
  const int64_t target = piece.segment.target;
  if (target < 0) return;

  Elements base[kVecs] = {}, own[kVecs] = {};
  for_each_vec([&](int p) {
    if (job.base && !is_chunk) base[p] = Elements::load_from(address(job.base, target, p));
    if (Reducer::kComparesRows) own[p] = Elements::load_from(address(job.own, target, p));
  });
  typename Reducer::State states[kVecs][Shape::kVecSize];
  for (auto& vec : states)
    for (auto& state : vec) state = reducer.identity();

  MMOPS_KEEP_LOOP
  for (int64_t entry = piece.span.begin; entry < piece.span.end; entry += kRowsInFlight) {
    const int count = min<int64_t>(piece.span.end - entry, kRowsInFlight);
    decltype(segmentation.row(0, 0)) rows[kRowsInFlight] = {};
    Elements values[kRowsInFlight][kVecs] = {}, rivals[kRowsInFlight][kVecs] = {};
    const char* starts[kRowsInFlight] = {};
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r)
      if (r < count) rows[r] = segmentation.row(piece.owner, entry + r);
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r)
      if (r < count && names_row<Segmentation>(rows[r], job.rows, faults)) starts[r] = job.rows[rows[r]].data;
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r)
      for_each_vec([&](int p) {
        if (!starts[r]) return;
        values[r][p] = Elements::load_from(starts[r] + offsets[p]);
        if (Reducer::kComparesRows) rivals[r][p] = Elements::load_from(address(job.rivals, rows[r], p));
      });
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (Reducer::kAddsFaultyAsZero ? r >= count : !starts[r]) continue;
      const Acc weight = has_weights ? job.weights.template get<T>((entry + r) * job.heads + head) : Acc(1);
#pragma unroll
      for (int column = 0; column < kVecs * Shape::kVecSize; ++column) {
        const int p = column / Shape::kVecSize, i = column % Shape::kVecSize;
        Acc term = values[r][p][i];
        if constexpr (Reducer::kComparesRows)
          term = reducer.term(term, rivals[r][p][i], own[p][i]);
        else if (has_weights)
          term = multiply(weight, term);
        states[p][i] = reducer.add(states[p][i], term);
      }
    }
  }

  for_each_vec([&](int p) {
    const auto finished = [&](int i) { return reducer.finish(states[p][i], base[p][i], piece.span.size()); };
    if (is_chunk)
      for (int i = 0; i < Shape::kVecSize; ++i) partials.at(task, column_of(p) + i) = states[p][i];
    else
      store(address(job.out, target, p), Elements::of(finished).bits);
  });
}

// The short runs of sorted entries that carry their values. With nothing to look up, a run's first thread
// walks along it.
template <class T>
__global__ void __launch_bounds__(2 * kThreads)
    carried_kernel(const __grid_constant__ Runs runs, const __grid_constant__ Rows out, int longest) {
  constexpr int kKeyShift = 8 * PackCells::kMaxCarriedBytes;
  const int64_t first = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  pdl_wait();
  if (first >= runs.entries) return;
  const uint64_t* entries = runs.sorted + first;
  const int left = runs.entries - first;
  uint64_t entry = entries[0];
  const uint64_t previous = first > 0 ? entries[-1] : ~entry,
                 far = longest < left ? entries[longest] : ~entry;
  const uint32_t cell = entry >> kKeyShift;
  if (cell == runs.cells || previous >> kKeyShift == cell || far >> kKeyShift == cell) return;

  char* address = out[cell].data;
  const Accumulator<T> base = load<T>(address);
  Accumulator<T> sum(0);
  MMOPS_KEEP_LOOP
  for (int i = 1; entry >> kKeyShift == cell; ++i) {
    sum = add(sum, Vec<T, 1>{RawVec<sizeof(T)>(entry)}[0]);
    entry = i < left ? entries[i] : ~entry;
  }
  store(address, T(add(base, sum)));
}

template <int kVecSize, int kVecs, class Segmentation, class Reducer>
void run(Shape<kVecSize, kVecs>, Segmentation segmentation, const Reduction& job, Reducer reducer,
         const Partials<Reducer>& partials, const Context& context) {
  using T = typename Reducer::Element;
  if constexpr (std::is_same_v<Segmentation, Runs> && sizeof(T) <= PackCells::kMaxCarriedBytes) {
    if (segmentation.carries_values) {
      const LaunchShape grid{ceil_div(segmentation.entries, 2 * kThreads), 2 * kThreads};
      launch(carried_kernel<T>, grid, context, segmentation, job.out, int(partials.chunks.length));
      segmentation.segments = 0;  // only the chunks of the long runs are left
    }
  }
  const int64_t tasks = partials.chunks.count + segmentation.segments;
  const int64_t row_threads = max<int64_t>(ceil_div(partials.columns.size(), kVecSize * kVecs), 1);
  launch(kernel<Segmentation, Reducer, Shape<kVecSize, kVecs>>,
         {ceil_div(tasks * row_threads, kThreads), kThreads}, context, segmentation, job, reducer, partials,
         row_threads, context.faults);
}

}  // namespace mmops::cuda::reduce_elements
