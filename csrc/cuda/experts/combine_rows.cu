// A warp takes a span of a token's vectors, and each of its lanes looks up one choice.
#include "common/experts/combine_rows.h"
#include "cuda/primitives/tensor_cores.cuh"

namespace mmops::cuda {
namespace {

constexpr int kWarps = 4, kBatch = 8;
// With more tokens than this, a lane takes several vectors for one look-up.
constexpr int kFewTokens = 256, kLaneVecs = 4;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    combine_rows_kernel(const __grid_constant__ CombineRows job, int span, WideDivmod spans, Faults faults) {
  constexpr int kSize = kVecBytes / sizeof(T);
  using Elements = Vec<T, kSize>;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t warp = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize, token = spans.div(warp);
  const int begin = (warp - token * spans.divisor()) * span, end = min(begin + span, job.row_vecs);
  int own_row = -1;
  float own_weight = 0;
  if (token < job.tokens && lane < job.choices) {
    const int64_t key = token * job.choices + lane;
    const float weight = job.weights ? job.weights.get<T>(key) : 1;
    own_row = job.plan.check_both(key, *job.last_offset, faults);
    if (own_row >= 0) own_weight = weight;
  }

  pdl_wait();
  if (token >= job.tokens) return;
  MMOPS_KEEP_LOOP
  for (int vec = begin + lane; vec - lane < end; vec += kWarpSize) {
    const auto offset = [&](int64_t row) { return (row * job.row_vecs + vec) * kVecBytes; };
    const Elements base = job.base && vec < end ? Elements::load_from(job.base + offset(token)) : Elements{};
    float sums[kSize] = {};
    MMOPS_KEEP_LOOP
    for (int first = 0; first < job.choices; first += kBatch) {
      Elements terms[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (const int row = __shfl_sync(kFullWarp, own_row, first + i); row >= 0 && vec < end)
          terms[i] = Elements::load_from(job.rows + offset(row));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = __shfl_sync(kFullWarp, own_weight, first + i);
        for (int e = 0; e < kSize; ++e) sums[e] += weight * terms[i][e];
      }
    }
    if (vec < end)
      store(job.out + offset(token), Elements::of([&](int e) { return sums[e] + base[e]; }).bits);
  }
}

}  // namespace

void run(const CombineRows& job, const Context& context) {
  const int64_t spans = ceil_div(job.row_vecs, kWarpSize * (job.tokens <= kFewTokens ? 1 : kLaneVecs));
  const int span = round_up(ceil_div(job.row_vecs, spans), kWarpSize);
  const int64_t blocks = ceil_div(job.tokens * spans, kWarps);
  visit_half(job.dtype, [&](auto type) {
    launch(combine_rows_kernel<typename decltype(type)::type>, {blocks, kWarps * kWarpSize}, context, job,
           span, WideDivmod(spans, blocks * kWarps), context.faults);
  });
}

}  // namespace mmops::cuda
