// A warp takes 32 vectors of a token, and each of its lanes looks up one choice.
#include "common/experts/combine_few.h"
#include "cuda/primitives/tensor_cores.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 128, kBatch = 8;

template <class T>
__global__ void __launch_bounds__(kThreads)
    combine_few_kernel(const __grid_constant__ CombineFew job, Faults faults) {
  using Elements = Vec<T, kVecBytes / sizeof(T)>;
  const int lane = threadIdx.x % kWarpSize, token = blockIdx.x % job.tokens;
  const int vec = blockIdx.x / job.tokens * kThreads + threadIdx.x;
  int own_row = -1;
  float own_weight = 1;
  if (lane < job.choices) {
    const int64_t key = token * job.choices + lane, slot = job.slot[key];
    if (job.weights) own_weight = job.weights.get<T>(key);
    if (slot >= 0 && faults.check(FaultKind::kSlot, slot, job.slot.count)) own_row = slot;
  }

  pdl_wait();
  float sums[kVecBytes / sizeof(T)] = {};
  MMOPS_KEEP_LOOP
  for (int first = 0; first < job.choices; first += kBatch) {
    Elements terms[kBatch] = {};
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = __shfl_sync(kFullWarp, own_row, first + i);
      weights[i] = __shfl_sync(kFullWarp, own_row < 0 ? 0 : own_weight, first + i);
      if (row >= 0 && vec < job.row_vecs)
        terms[i] = Elements::load_from(job.rows + (row * job.row_vecs + vec) * kVecBytes);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      for (int e = 0; e < std::extent_v<decltype(sums)>; ++e) sums[e] += weights[i] * terms[i][e];
  }
  if (vec < job.row_vecs)
    store(job.out + (int64_t(token) * job.row_vecs + vec) * kVecBytes,
          Elements::of([&](int e) { return sums[e]; }).bits);
}

}  // namespace

void run(const CombineFew& job, const Context& context) {
  visit_half(job.dtype, [&](auto type) {
    launch(combine_few_kernel<typename decltype(type)::type>,
           {job.tokens * ceil_div(job.row_vecs, kThreads), kThreads}, context, job, context.faults);
  });
}

}  // namespace mmops::cuda
