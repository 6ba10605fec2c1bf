// The row reducer on the CPU. See Note [Long segments]: results do not depend on the number of threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "common/reduce/chunks.h"
#include "cpu/base/rows.h"

namespace mmops::cpu {
namespace reduce_rows {

using Piece = Chunks::Piece;

constexpr int64_t kMinChunk = 512;
// Rows are looked up a batch at a time, and prefetched, so that their cache misses overlap.
constexpr int kBatch = 16;
constexpr int64_t kPrefetchBytes = 256;

// The rows of a batch of entries. A segmentation is reached only through this, so that the arithmetic below
// is compiled once for all of them.
struct Batch {
  int size = 0;
  int64_t entries[kBatch], rows[kBatch];

  // Takes the first entries of `span`, which belongs to segment m.
  template <class Segmentation>
  void look_up(const Segmentation& segmentation, const Rows& from, int64_t m, Span span,
               const Faults& faults) {
    const int64_t prefetched = std::min(from.inner.size[0], kPrefetchBytes);
    size = 0;
    for (int64_t entry = span.begin; entry < std::min(span.end, span.begin + kBatch); ++entry) {
      const int64_t row = segmentation.row(m, entry);
      if (!names_row<Segmentation>(row, from, faults)) continue;
      const char* data = from[row].data;
      for (int64_t byte = 0; byte < prefetched; byte += kLineBytes) __builtin_prefetch(data + byte);
      entries[size] = entry;
      rows[size++] = row;
    }
  }
};

// One thread's arithmetic on whole rows.
template <class Reducer>
class Worker {
  using T = typename Reducer::Element;
  using Acc = typename Reducer::Value;
  using State = typename Reducer::State;

 public:
  Worker(const Reduction& job, Reducer reducer)
      : job_(job),
        reducer_(reducer),
        columns_(job.row_bytes / sizeof(T)),
        head_columns_(job.head_bytes() / sizeof(T)),
        a_(job.row_bytes),
        b_(job.row_bytes),
        c_(job.row_bytes) {}

  void clear(State* states) const { std::fill_n(states, columns_, reducer_.identity()); }

  void merge(State* states, const State* partial) const {
    for (int64_t c = 0; c < columns_; ++c) states[c] = reducer_.merge(states[c], partial[c]);
  }

  MMOPS_VECTORIZED void accumulate(State* __restrict states, const Batch& batch, int64_t target) {
    const Reducer reducer = reducer_;
    const int64_t columns = columns_, head_columns = head_columns_;
    for (int i = 0; i < batch.size; ++i) {
      const T* row = a_.read(job_.rows[batch.rows[i]]);
      if constexpr (Reducer::kComparesRows) {
        const T *rival = b_.read(job_.rivals[batch.rows[i]]), *own = c_.read(job_.own[target]);
        for (int64_t c = 0; c < columns; ++c)
          states[c] = reducer.add(states[c], reducer.term(row[c], rival[c], own[c]));
      } else if (job_.weights) {
        for (int64_t head = 0, c = 0; head < job_.heads; ++head) {
          const Acc weight = job_.weights.get<T>(batch.entries[i] * job_.heads + head);
          for (const int64_t end = c + head_columns; c < end; ++c)
            states[c] = reducer.add(states[c], multiply(weight, Acc(row[c])));
        }
      } else {
        for (int64_t c = 0; c < columns; ++c) states[c] = reducer.add(states[c], Acc(row[c]));
      }
    }
  }

  void finish(const State* states, const Segment& segment) {
    const T* base = job_.base ? a_.read(job_.base[segment.target]) : nullptr;
    b_.write(job_.out[segment.target], [&](T* out) { round(states, base, segment.span.size(), out); });
  }

 private:
  MMOPS_VECTORIZED void round(const State* __restrict states, const T* base, int64_t length, T* out) const {
    const Reducer reducer = reducer_;
    const int64_t columns = columns_;
    for (int64_t c = 0; c < columns; ++c)
      out[c] = T(reducer.finish(states[c], base ? Acc(base[c]) : Acc(0), length));
  }

  const Reduction& job_;
  Reducer reducer_;
  int64_t columns_, head_columns_;
  DenseRow<T> a_, b_, c_;
};

// Like `at::parallel_for`, but threads take small ranges as they become free: tasks differ widely in length.
inline void share_out(int64_t tasks, int64_t total_bytes, c10::function_ref<void(int64_t, int64_t)> body) {
  const int64_t threads = std::clamp<int64_t>(total_bytes / kGrainBytes, 1, at::get_num_threads());
  const int64_t grain = threads == 1 ? tasks : ceil_div(tasks, threads * 64);
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (int64_t first; (first = next.fetch_add(grain)) < tasks;) body(first, std::min(first + grain, tasks));
  });
}

template <class Segmentation>
void find_faults(const Segmentation& segmentation, const Rows& rows, const Faults& faults) {
  share_out(segmentation.segments, 8 * segmentation.entries, [&](int64_t first, int64_t last) {
    for (int64_t m = first; m < last; ++m) {
      const Span span = segmentation.segment(m, faults).span;
      for (int64_t entry = span.begin; entry < span.end; ++entry)
        names_row<Segmentation>(segmentation.row(m, entry), rows, faults);
    }
  });
}

// Reduces `piece_of(task)` for each task, and calls `done(worker, task, piece, states)` if it has a target.
// While one batch is added the next is on its way from memory, even if it is the next piece's.
template <class Segmentation, class Reducer>
void reduce_pieces(
    const Segmentation& segmentation, const Reduction& job, Reducer reducer, int64_t tasks,
    const Faults& faults, c10::function_ref<Piece(int64_t)> piece_of,
    c10::function_ref<void(Worker<Reducer>&, int64_t, const Piece&, typename Reducer::State*)> done) {
  using State = typename Reducer::State;
  const int64_t work = (segmentation.entries + segmentation.segments) * (job.row_bytes + 16);
  share_out(tasks, work, [&](int64_t first, int64_t last) {
    Worker<Reducer> worker(job, reducer);
    const Scratch<State> states(job.row_bytes / sizeof(typename Reducer::Element));
    Batch batches[2], *ready = batches, *pending = batches + 1;
    Piece piece, next;  // The first turn has no piece, and only looks up the next one's rows.
    for (int64_t task = first - 1; task < last; ++task, piece = next) {
      next = task + 1 < last ? piece_of(task + 1) : Piece{};
      const int64_t target = piece.segment.target;
      if (target >= 0) worker.clear(states.get());
      Span rest = piece.span;
      do {
        rest.begin += kBatch;
        const bool goes_on = rest.size() > 0;
        pending->look_up(segmentation, job.rows, goes_on ? piece.owner : next.owner,
                         goes_on ? rest : next.span, faults);
        if (target >= 0) worker.accumulate(states.get(), *ready, target);
        std::swap(ready, pending);
      } while (rest.size() > 0);
      if (target >= 0) done(worker, task, piece, states.get());
    }
  });
}

template <class Segmentation, class Reducer>
void reduce(const Segmentation& segmentation, const Reduction& job, Reducer reducer, const Faults& faults) {
  using State = typename Reducer::State;
  const int64_t columns = job.row_bytes / sizeof(typename Reducer::Element);
  const int64_t most_chunks = job.scratch_budget() / (columns * sizeof(State) + sizeof(Segment)) + 1;
  const Chunks chunks{std::max(kMinChunk, ceil_div(segmentation.entries, most_chunks))};

  // Unlike a GPU's host, this one sees which segments are long. Only those get partial results.
  std::vector<Piece> pieces;
  std::mutex adding;
  const auto short_segment = [&](int64_t m) -> Piece {
    const Segment segment = segmentation.segment(m, faults);
    if (segment.span.size() <= chunks.length) return {m, segment, segment.span};
    const std::lock_guard lock(adding);
    const auto [first, last] = chunks.of_segment(segment.span);
    for (int64_t chunk = first; chunk < last; ++chunk)
      pieces.push_back({m, segment, chunks.part_of(segment.span, chunk)});
    return {};
  };
  reduce_pieces<Segmentation, Reducer>(
      segmentation, job, reducer, segmentation.segments, faults, short_segment,
      [](auto& worker, int64_t, const Piece& piece, State* states) { worker.finish(states, piece.segment); });
  if (pieces.empty()) return;

  const Scratch<State> partials(pieces.size() * columns);
  reduce_pieces<Segmentation, Reducer>(
      segmentation, job, reducer, pieces.size(), faults, [&](int64_t i) { return pieces[i]; },
      [&](auto&, int64_t i, const Piece&, State* states) {
        std::copy_n(states, columns, partials.get() + i * columns);
      });

  Worker<Reducer> worker(job, reducer);
  State* total = nullptr;
  for (size_t i = 0; i < pieces.size(); ++i) {
    const auto& [owner, segment, span] = pieces[i];
    State* partial = partials.get() + i * columns;
    if (span.begin == segment.span.begin)
      total = partial;
    else
      worker.merge(total, partial);
    if (span.end == segment.span.end) worker.finish(total, segment);
  }
}

}  // namespace reduce_rows

template <class Segmentation, template <class> class Reducer>
void run(const ReduceRows<Segmentation, Reducer>& job, const Context& context) {
  const Reduction& reduction = job.reduction;
  if (reduction.out.data == reduction.base.data)
    reduce_rows::find_faults(job.segmentation, reduction.rows, context.faults);
  job.template visit_reducer<c10::Half, c10::BFloat16>(
      [&](auto reducer) { reduce_rows::reduce(job.segmentation, reduction, reducer, context.faults); });
}

}  // namespace mmops::cpu
