// The row reducer for rows that are strided or very short: a thread to a few columns of each task, which
// looks up its own entries. A task is a short segment, or one piece of a long one: see Note [Long segments].
#pragma once

#include "cuda/kernels/partials.cuh"

namespace mmops::cuda::reduce_elements {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 4;

// A thread's columns: kPacks packs of kPackSize elements, each of which is contiguous and aligned.
template <int kPackSize_, int kPacks_>
struct Shape {
  static constexpr int kPackSize = kPackSize_, kPacks = kPacks_;
};

// A task has `lanes` threads, and at least one: rows of no width still have their indices checked.
template <class Segmentation, class Reducer, class Shape>
__global__ void __launch_bounds__(kThreads)
    kernel(const __grid_constant__ Segmentation segmentation, const __grid_constant__ Reduction job,
           Reducer reducer, const __grid_constant__ Partials<typename Reducer::Acc> partials, int64_t lanes,
           Faults faults) {
  using T = typename Reducer::Element;
  using Acc = typename Reducer::Acc;
  using Elements = Pack<T, Shape::kPackSize>;
  constexpr int kPacks = Shape::kPacks;
  const uint64_t item = uint64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t task = lanes > 1 ? item / lanes : item, lane = item - task * lanes;
  const bool is_chunk = task < partials.chunks.count;
  const auto column_of = [&](int p) { return (lane + p * lanes) * Shape::kPackSize; };
  const auto byte_of = [&](int p) { return (partials.columns.begin + column_of(p)) * sizeof(T); };
  const auto address = [&](const Rows& of, int64_t row, int p) {
    return of[row].data + of.inner.offset(byte_of(p));
  };
  const auto for_each_pack = [&](auto f) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
      if (column_of(p) < partials.columns.size()) f(p);
  };
  int64_t offsets[kPacks] = {};
  for_each_pack([&](int p) { offsets[p] = job.rows.inner.offset(byte_of(p)); });

  await_stream();
  if (task - partials.chunks.count >= segmentation.segments) return;
  const Chunks::Piece piece = is_chunk
                                  ? partials.chunks.piece(segmentation, task, faults)
                                  : partials.chunks.whole(segmentation, task - partials.chunks.count, faults);
  if (is_chunk && lane == 0) partials.record(task, piece);
  const int64_t target = piece.segment.target;
  if (target < 0) return;

  Elements base[kPacks] = {}, own[kPacks] = {};
  for_each_pack([&](int p) {
    if (job.base && !is_chunk) base[p] = Elements::load_from(address(job.base, target, p));
    if (Reducer::kComparesRows) own[p] = Elements::load_from(address(job.own, target, p));
  });
  Acc sums[kPacks][Shape::kPackSize];
  for (auto& pack : sums)
    for (Acc& sum : pack) sum = reducer.identity();

  MMOPS_KEEP_LOOP
  for (int64_t entry = piece.span.begin; entry < piece.span.end; entry += kRowsInFlight) {
    const int count = lesser<int64_t>(piece.span.end - entry, kRowsInFlight);
    decltype(segmentation.row(0, 0)) rows[kRowsInFlight] = {};
    Elements values[kRowsInFlight][kPacks] = {}, rivals[kRowsInFlight][kPacks] = {};
    const char* starts[kRowsInFlight] = {};
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r)
      if (r < count) rows[r] = segmentation.row(piece.owner, entry + r);
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r)
      if (r < count && names_row<Segmentation>(rows[r], job.rows, faults)) starts[r] = job.rows[rows[r]].data;
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r)
      for_each_pack([&](int p) {
        if (!starts[r]) return;
        values[r][p] = Elements::load_from(starts[r] + offsets[p]);
        if (Reducer::kComparesRows) rivals[r][p] = Elements::load_from(address(job.rivals, rows[r], p));
      });
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      // A faulty entry reads as zero, which only an extreme notices.
      if (std::is_same_v<Reducer, Extreme<T>> ? r >= count : !starts[r]) continue;
      const Acc weight = job.weights ? job.weights.template get<T>(entry + r) : Acc(1);
#pragma unroll
      for (int column = 0; column < kPacks * Shape::kPackSize; ++column) {
        const int p = column / Shape::kPackSize, i = column % Shape::kPackSize;
        Acc term = values[r][p][i];
        if constexpr (Reducer::kComparesRows)
          term = reducer.term(term, rivals[r][p][i], own[p][i]);
        else if (job.weights)
          term = multiply(weight, term);
        sums[p][i] = reducer.merge(sums[p][i], term);
      }
    }
  }

  for_each_pack([&](int p) {
    const auto finished = [&](int i) { return reducer.finish(sums[p][i], base[p][i], piece.span.size()); };
    if (is_chunk)
      for (int i = 0; i < Shape::kPackSize; ++i) partials.at(task, column_of(p) + i) = sums[p][i];
    else
      store(address(job.out, target, p), Elements::of(finished).bits);
  });
}

// The short runs of sorted entries that carry their values. With nothing to look up, a run's first thread
// walks along it.
template <class T>
__global__ void __launch_bounds__(2 * kThreads)
    carried_kernel(const __grid_constant__ Runs runs, const __grid_constant__ Rows out, int longest) {
  constexpr int kKeyShift = 8 * PackCells::kMostCarriedBytes;
  const int64_t first = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  await_stream();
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
    sum = add(sum, Pack<T, 1>{Word<sizeof(T)>(entry)}[0]);
    entry = i < left ? entries[i] : ~entry;
  }
  store(address, T(add(base, sum)));
}

template <int kPackSize, int kPacks, class Segmentation, class Reducer>
cudaError_t run(Shape<kPackSize, kPacks>, Segmentation segmentation, const Reduction& job, Reducer reducer,
                const Partials<typename Reducer::Acc>& partials, const Context& context) {
  using T = typename Reducer::Element;
  if constexpr (std::is_same_v<Segmentation, Runs> && sizeof(T) <= PackCells::kMostCarriedBytes) {
    if (segmentation.carries_values) {
      const Grid grid{ceil_div(segmentation.entries, 2 * kThreads), 2 * kThreads};
      if (const auto error = launch(carried_kernel<T>, grid, context.stream, segmentation, job.out,
                                    int(partials.chunks.length)))
        return error;
      segmentation.segments = 0;  // which leaves the chunks
    }
  }
  const int64_t tasks = partials.chunks.count + segmentation.segments;
  const int64_t lanes = greater<int64_t>(ceil_div(partials.columns.size(), kPackSize * kPacks), 1);
  return launch(kernel<Segmentation, Reducer, Shape<kPackSize, kPacks>>,
                {ceil_div(tasks * lanes, kThreads), kThreads}, context.stream, segmentation, job, reducer,
                partials, lanes, context.faults);
}

}  // namespace mmops::cuda::reduce_elements
