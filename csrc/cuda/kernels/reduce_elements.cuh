// The row reducer for rows that are strided or very short: a thread to each element of each task, which looks
// up its own entries. A task is a short segment, or one piece of a long one: see Note [Long segments].
#pragma once

#include "cuda/kernels/partials.cuh"

namespace mmops::cuda::reduce_elements {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 4;

template <class Segmentation, class Reducer>
__global__ void __launch_bounds__(kThreads)
    kernel(const __grid_constant__ Segmentation segmentation, const __grid_constant__ Reduction job,
           Reducer reducer, const __grid_constant__ Partials<typename Reducer::Acc> partials, Faults faults) {
  using T = typename Reducer::Element;
  using Acc = typename Reducer::Acc;
  // Rows of no width have no address, but their indices are still checked.
  const bool has_width = partials.columns.size() > 0;
  const uint64_t item = uint64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t task = partials.columns.size() > 1 ? item / partials.columns.size() : item;
  const int64_t column = has_width ? item - task * partials.columns.size() : 0;
  const int64_t byte = (partials.columns.begin + column) * sizeof(T), offset = job.rows.inner.offset(byte);
  const bool is_chunk = task < partials.chunks.count;

  await_stream();
  if (task - partials.chunks.count >= segmentation.segments) return;
  const Chunks::Piece piece = is_chunk
                                  ? partials.chunks.piece(segmentation, task, faults)
                                  : partials.chunks.whole(segmentation, task - partials.chunks.count, faults);
  if (is_chunk && column == 0) partials.record(task, piece);
  const int64_t target = piece.segment.target;
  if (target < 0) return;

  const T base = job.base && !is_chunk ? load<T>(job.base[target].at(byte)) : T{};
  const T own = Reducer::kComparesRows && has_width ? load<T>(job.own[target].at(byte)) : T{};
  Acc sum = reducer.identity();
  MMOPS_KEEP_LOOP
  for (int64_t entry = piece.span.begin; entry < piece.span.end; entry += kRowsInFlight) {
    const int count = lesser<int64_t>(piece.span.end - entry, kRowsInFlight);
    decltype(segmentation.row(0, 0)) rows[kRowsInFlight] = {};
    T values[kRowsInFlight] = {}, rivals[kRowsInFlight] = {};
    bool is_live[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r)
      if (r < count) rows[r] = segmentation.row(piece.owner, entry + r);
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      is_live[r] = r < count && names_row<Segmentation>(rows[r], job.rows, faults) && has_width;
      if (is_live[r]) values[r] = load<T>(job.rows[rows[r]].data + offset);
      if (is_live[r] && Reducer::kComparesRows) rivals[r] = load<T>(job.rivals[rows[r]].at(byte));
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      // A faulty entry reads as zero, which only an extreme notices.
      if (std::is_same_v<Reducer, Extreme<T>> ? r >= count : !is_live[r]) continue;
      Acc term = values[r];
      if constexpr (Reducer::kComparesRows)
        term = reducer.term(term, rivals[r], own);
      else if (job.weights)
        term = multiply(job.weights.template get<T>(entry + r), term);
      sum = reducer.merge(sum, term);
    }
  }

  if (!has_width) return;
  if (is_chunk)
    partials.at(task, column) = sum;
  else
    store(job.out[target].at(byte), T(reducer.finish(sum, base, piece.span.size())));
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

template <class Segmentation, class Reducer>
cudaError_t run(Segmentation segmentation, const Reduction& job, Reducer reducer,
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
  return launch(kernel<Segmentation, Reducer>,
                {ceil_div(tasks * greater<int64_t>(partials.columns.size(), 1), kThreads), kThreads},
                context.stream, segmentation, job, reducer, partials, context.faults);
}

}  // namespace mmops::cuda::reduce_elements
