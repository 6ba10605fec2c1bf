// The row reducer: picks a kernel, and runs it on a slab of columns at a time.
#include "cuda/kernels/reduce_elements.cuh"
#include "cuda/kernels/reduce_partials.cuh"
#include "cuda/kernels/reduce_words.cuh"

namespace mmops::cuda {
namespace {

// A slab is as wide as the cache and the memory for partial results allow. These are the first one's.
template <class T, class Segmentation>
Partials<Accumulator<T>> first_slab(const Segmentation& segmentation, const Reduction& job, void* scratch) {
  constexpr int64_t kLineColumns = kLineBytes / sizeof(T);
  const Chunks chunks = Chunks::of(segmentation, kChunk);
  int64_t columns = job.access().slab_bytes(job.row_bytes) / sizeof(T);
  if (chunks.count > 0) {
    const int64_t fit = job.scratch_budget() / (chunks.count * sizeof(Accumulator<T>));
    if (fit < columns) columns = lesser(columns, greater<int64_t>(fit / kLineColumns, 1) * kLineColumns);
  }
  return {chunks, {0, columns}, static_cast<Strip<Accumulator<T>>*>(scratch)};
}

template <class Reducer, class Segmentation>
cudaError_t reduce_slab(const Segmentation& segmentation, const Reduction& job, Reducer reducer,
                        const Partials<typename Reducer::Acc>& partials, const Context& context) {
  using T = typename Reducer::Element;
  using reduce_words::Shape;
  // A shape chooses its own kernel's `run`.
  const auto with = [&](auto shape) { return run(shape, segmentation, job, reducer, partials, context); };
  const Access access = job.access();
  constexpr bool kIsPlainSum = std::is_same_v<Reducer, Sum<T>> && !kIsComplex<T> && !std::is_same_v<T, bool>;

  if constexpr (Segmentation::kIsTuned && (kIsTuned<T> || (kIsPlainSum && sizeof(T) == 1))) {
    if (access.contiguous && access.width() == kWordBytes) {
      // On an H100 streaming loads gain segments up to 4 points of copy speed, and lose `combine` 2.
      constexpr bool kIsCombine = std::is_same_v<Segmentation, Choices>;
      if constexpr (kIsCombine)
        if (segmentation.per_token <= 2) return with(Shape<AlignedLane<true>, 2, 56>{});
      return with(Shape<AlignedLane<!kIsCombine>, Reducer::kComparesRows ? 2 : 6, 64>{});
    }
  }
  if constexpr (Segmentation::kIsTuned && (kIsTuned<T> || kIsPlainSum)) {
    if (access.contiguous && partials.columns.size() * sizeof(T) >= 2 * kWordBytes)
      return with(Shape<ShiftedLane<T>, Reducer::kComparesRows ? 1 : 4, 80>{});
  }
  if constexpr (Segmentation::kIsTuned && kIsTuned<T> && kIsPlainSum) {
    if (access.width() == kWordBytes) return with(reduce_elements::Shape<kWordBytes / sizeof(T), 1>{});
    if (partials.columns.size() > 4) return with(reduce_elements::Shape<1, 4>{});
  }
  return with(reduce_elements::Shape<1, 1>{});
}

template <class Reducer, class Segmentation>
cudaError_t reduce(const Segmentation& segmentation, const Reduction& job, Reducer reducer, void* scratch,
                   const Context& context) {
  using T = typename Reducer::Element;
  const int64_t columns = job.row_bytes / sizeof(T);
  auto partials = first_slab<T>(segmentation, job, scratch);
  const int64_t slab = partials.columns.size();
  do {
    if (const auto error = reduce_slab(segmentation, job, reducer, partials, context)) return error;
    if (const auto error = reduce_partials::run(job, reducer, partials, context.stream)) return error;
    partials.columns = {partials.columns.end, lesser(partials.columns.end + slab, columns)};
  } while (partials.columns.size() > 0);
  return cudaSuccess;
}

// Without weights, complex numbers add up as pairs of real ones, which have the wide kernels.
Dtype summed_as(const Reduction& job) {
  if (job.weights) return job.dtype;
  return job.dtype == Dtype::kComplexFloat    ? Dtype::kFloat
         : job.dtype == Dtype::kComplexDouble ? Dtype::kDouble
                                              : job.dtype;
}

}  // namespace

size_t reduce_rows_scratch_bytes(const Segmentation& any, const Reduction& job) {
  return visit_dtype(summed_as(job), [&](auto type) {
    using T = typename decltype(type)::type;
    return std::visit(
        [&](const auto& segmentation) { return first_slab<T>(segmentation, job, nullptr).bytes(); }, any);
  });
}

cudaError_t reduce_rows(const Segmentation& any, const Reduction& job, void* scratch,
                        const Context& context) {
  return std::visit(
      [&](const auto& segmentation) {
        return visit_dtype(summed_as(job), [&](auto type) {
          using T = typename decltype(type)::type;
          return visit_reducer<T, std::decay_t<decltype(segmentation)>>(
              job.kind, [&](auto reducer) { return reduce(segmentation, job, reducer, scratch, context); });
        });
      },
      any);
}

}  // namespace mmops::cuda
