// The segment softmax on the CPU. See Note [Long segments]: results do not depend on the number of threads.
#include "common/reduce/segment_softmax.h"

#include "cpu/layers/arithmetic.h"
#include "cpu/reduce/reduce_rows.h"

namespace mmops::cpu {
namespace {

using reduce_rows::share_out;

// One thread's arithmetic on whole rows. The states' tops are apart from their sums, so that loops vectorize.
template <class T>
class Worker {
  using Real = Accumulator<T>;

 public:
  explicit Worker(const SegmentSoftmax& job)
      : job_(job), columns_(job.row_bytes / sizeof(T)), x_(job.row_bytes), grad_(job.row_bytes) {}

  MMOPS_VECTORIZED void fold(Span span, Real* __restrict tops, Real* __restrict sums) {
    const int64_t columns = columns_;
    std::fill_n(tops, columns, job_.grad ? 0 : -INFINITY);
    std::fill_n(sums, columns, 0);
    for (int64_t row = span.begin; row < span.end && !job_.grad; ++row) {
      const T* x = x_.read(job_.x[row]);
      for (int64_t c = 0; c < columns; ++c) tops[c] = max<Real>(tops[c], x[c]);
    }
    for (int64_t row = span.begin; row < span.end; ++row) {
      const T *x = x_.read(job_.x[row]), *grad = job_.grad ? grad_.read(job_.grad[row]) : nullptr;
      if (grad)
        for (int64_t c = 0; c < columns; ++c) sums[c] += Real(x[c]) * Real(grad[c]);
      else
        for (int64_t c = 0; c < columns; ++c) sums[c] += Math::exp(Real(x[c]) - shift_for(tops[c]));
    }
  }

  MMOPS_VECTORIZED void write(Span span, const Real* __restrict tops, const Real* __restrict sums) {
    const int64_t columns = columns_;
    for (int64_t row = span.begin; row < span.end; ++row) {
      const T *x = x_.read(job_.x[row]), *grad = job_.grad ? grad_.read(job_.grad[row]) : nullptr;
      T* __restrict out = reinterpret_cast<T*>(job_.out[row].data);
      if (grad)
        for (int64_t c = 0; c < columns; ++c) out[c] = T(Real(x[c]) * (Real(grad[c]) - sums[c]));
      else
        for (int64_t c = 0; c < columns; ++c) out[c] = T(Math::exp(Real(x[c]) - tops[c]) / sums[c]);
    }
  }

 private:
  const SegmentSoftmax& job_;
  int64_t columns_;
  DenseRow<T> x_, grad_;
};

template <class T>
void softmax(const SegmentSoftmax& job, const Faults& faults) {
  using Real = Accumulator<T>;
  const Offsets& segments = job.segments;
  const int64_t columns = job.row_bytes / sizeof(T), bytes = segments.entries * (job.row_bytes + 16);
  const Chunks chunks{reduce_rows::kMinChunk};

  struct Piece {
    Span span;
    size_t first;  // of its segment's pieces
  };
  std::vector<Piece> pieces;
  std::mutex adding;
  share_out(segments.segments, bytes, [&](int64_t first, int64_t last) {
    Worker<T> worker(job);
    const Scratch<Real> tops(columns), sums(columns);
    for (int64_t m = first; m < last; ++m) {
      const Span span = segments.segment(m, faults).span;
      if (span.size() > chunks.length) {
        const std::lock_guard lock(adding);
        const size_t leader = pieces.size();
        for (auto [chunk, end] = chunks.of_segment(span); chunk < end; ++chunk)
          pieces.push_back({chunks.part_of(span, chunk), leader});
      } else if (span.size() > 0) {
        worker.fold(span, tops.get(), sums.get());
        worker.write(span, tops.get(), sums.get());
      }
    }
  });
  for (const Span outside :
       {Span{0, segments.offsets[0]}, {segments.offsets[segments.segments], segments.entries}})
    std::memset(job.out.data + outside.begin * job.row_bytes, 0, outside.size() * job.row_bytes);
  if (pieces.empty()) return;

  const Scratch<Real> all_tops(pieces.size() * columns), all_sums(pieces.size() * columns);
  const auto tops = [&](size_t piece) { return all_tops.get() + piece * columns; };
  const auto sums = [&](size_t piece) { return all_sums.get() + piece * columns; };
  const auto for_each_piece = [&](auto f) {
    share_out(pieces.size(), bytes, [&](int64_t first, int64_t last) {
      Worker<T> worker(job);
      for (int64_t i = first; i < last; ++i) f(worker, i, pieces[i]);
    });
  };
  for_each_piece([&](auto& worker, size_t i, Piece piece) { worker.fold(piece.span, tops(i), sums(i)); });
  for (size_t i = 0; i < pieces.size(); ++i)
    for (int64_t c = 0; c < columns && i > pieces[i].first; ++c) {
      Real &top = tops(pieces[i].first)[c], &sum = sums(pieces[i].first)[c];
      const auto merged = ExpSum<Real>{top, sum} + ExpSum<Real>{tops(i)[c], sums(i)[c]};
      top = merged.top, sum = merged.sum;
    }
  for_each_piece([&](auto& worker, size_t, Piece piece) {
    worker.write(piece.span, tops(piece.first), sums(piece.first));
  });
}

}  // namespace

void run(const SegmentSoftmax& job, const Context& context) {
  visit_float(job.dtype, [&](auto type) { softmax<typename decltype(type)::type>(job, context.faults); });
}

}  // namespace mmops::cpu
