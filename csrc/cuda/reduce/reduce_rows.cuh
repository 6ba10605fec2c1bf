// The row reducer: picks a kernel, and runs it on a slab of columns at a time.
#pragma once

#include "common/reduce/choices.h"
#include "cuda/reduce/merge_partials.cuh"
#include "cuda/reduce/reduce_elements.cuh"
#include "cuda/reduce/reduce_vecs.cuh"

namespace mmops::cuda {
namespace reduce_rows {

// How many columns one launch takes: as many as the cache and the memory for partial results allow.
template <class Reducer>
int64_t slab_columns(const Reduction& job, const Chunks& chunks, const ReducePolicy& policy) {
  constexpr int64_t kElementBytes = sizeof(typename Reducer::Element),
                    kLineColumns = kLineBytes / kElementBytes;
  const int64_t columns = job.access().slab_bytes(job.row_bytes, policy.cached_bytes) / kElementBytes;
  if (chunks.count == 0) return columns;
  const int64_t fit = job.scratch_budget() / (chunks.count * sizeof(typename Reducer::State));
  return fit >= columns ? columns : min(columns, max<int64_t>(fit / kLineColumns, 1) * kLineColumns);
}

template <class Reducer, class Segmentation>
void reduce_slab(const Segmentation& segmentation, const Reduction& job, Reducer reducer,
                 const Partials<Reducer>& partials, const Context& context) {
  using T = typename Reducer::Element;
  using reduce_vecs::AlignedAccessor, reduce_vecs::Shape, reduce_vecs::ShiftedAccessor;
  // Each kernel's `run` is found in the namespace of its `Shape`.
  const auto with = [&](auto shape) { return run(shape, segmentation, job, reducer, partials, context); };
  // Heads must be whole vectors. Unless they are wide enough to give a block a part of its own, they go like
  // strided rows.
  Access access = job.access() | Access{uint64_t(job.head_bytes())};
  if (job.heads > 1)
    access.contiguous &= kIsModelFloat<T> && access.width() == kVecBytes &&
                         reduce_vecs::vecs_within_head(job, partials.columns.begin * sizeof(T)) >= 4;
  constexpr bool kIsPlainSum = std::is_same_v<Reducer, Sum<T>> && !kIsComplex<T> && !std::is_same_v<T, bool>;

  // A thread's registers allow fewer rows in flight if it compares rows, or has wide states.
  constexpr bool kIsHeavy =
      Reducer::kComparesRows || sizeof(typename Reducer::State) > sizeof(typename Reducer::Value);

  if constexpr (Segmentation::kIsVectorized && (kIsModelFloat<T> || (kIsPlainSum && sizeof(T) == 1))) {
    if (access.contiguous && access.width() == kVecBytes) {
      // On an H100 streaming loads gain segments up to 4 points of copy speed, and lose `combine` 2.
      constexpr bool kIsCombine = std::is_same_v<Segmentation, Choices>;
      if constexpr (kIsCombine)
        if (segmentation.per_token <= 2) return with(Shape<AlignedAccessor<true>, 2, 64>{});
      // Runs are short and need many blocks, and those of float32 fit in fewer registers without a spill.
      constexpr int kRegisters = Segmentation::kAreRuns && sizeof(T) == 4 ? 56 : 64;
      return with(Shape<AlignedAccessor<!kIsCombine>, kIsHeavy ? 2 : 6, kRegisters>{});
    }
  }
  if constexpr (Segmentation::kIsVectorized && (kIsModelFloat<T> || kIsPlainSum)) {
    if (access.contiguous && partials.columns.size() * sizeof(T) >= 2 * kVecBytes)
      return with(Shape<ShiftedAccessor<T>, kIsHeavy ? 1 : 4, 80>{});
  }
  if constexpr (Segmentation::kIsVectorized && kIsModelFloat<T> && kIsPlainSum) {
    if (access.width() == kVecBytes) return with(reduce_elements::Shape<kVecBytes / sizeof(T), 1>{});
    if (partials.columns.size() > 4 && job.heads == 1) return with(reduce_elements::Shape<1, 4>{});
  }
  return with(reduce_elements::Shape<1, 1>{});
}

template <class Reducer, class Segmentation>
void reduce(const Segmentation& segmentation, const Reduction& job, Reducer reducer, const Context& context) {
  const Chunks chunks = Chunks::of(segmentation, kChunk);
  const int64_t columns = job.row_bytes / sizeof(typename Reducer::Element);
  const int64_t slab = slab_columns<Reducer>(job, chunks, reduce_policy_for(context.device));
  Partials<Reducer> partials{chunks, {0, slab}};
  const auto scratch = context.scratch(partials.bytes());
  partials.strips = static_cast<Strip<Reducer>*>(scratch.get());
  do {
    reduce_slab(segmentation, job, reducer, partials, context);
    merge_partials::run(job, reducer, partials, context);
    partials.columns = {partials.columns.end, min(partials.columns.end + slab, columns)};
  } while (partials.columns.size() > 0);
}

}  // namespace reduce_rows

template <class Segmentation, template <class> class Reducer>
void run(const ReduceRows<Segmentation, Reducer>& job, const Context& context) {
  job.template visit_reducer<__half, __nv_bfloat16>(
      [&](auto reducer) { reduce_rows::reduce(job.segmentation, job.reduction, reducer, context); });
}

}  // namespace mmops::cuda
