// Claims are plain stores, which race. Those that were lost are all claims less the rows that have one.
// Atomics would tell at once, but they take turns at a hot row.
#include <cub/block/block_reduce.cuh>

#include "common/reduce/claims.h"
#include "cuda/primitives/launch.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 256, kLinksPerThread = 4, kRowsPerThread = 16;

__device__ void add_up(int term, int32_t* total) {
  using BlockReduce = cub::BlockReduce<int, kThreads>;
  __shared__ BlockReduce::TempStorage scratch;
  const int sum = BlockReduce(scratch).Sum(term);
  if (threadIdx.x == 0) atomicAdd(total, sum);
}

__global__ void __launch_bounds__(kThreads, kNoSpills)
    claim_kernel(const __grid_constant__ Claims job, Faults faults) {
  const int64_t first = int64_t(blockIdx.x) * kThreads * kLinksPerThread + threadIdx.x;
  pdl_wait();
  Links::Link links[kLinksPerThread];
  job.links.find(first, kThreads, links, faults);
  int claims = first == 0;  // the count starts at -1, like the sources
  for (const auto [from, to] : links)
    if (to >= 0) job.sources[to] = from, ++claims;
  add_up(claims, job.lost());
}

__global__ void __launch_bounds__(kThreads)
    count_kernel(const int32_t* sources, int64_t rows, int32_t* lost) {
  const int64_t first = int64_t(blockIdx.x) * kThreads * kRowsPerThread + threadIdx.x;
  pdl_wait();
  int claimed = 0;
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i)
    claimed += first + i * kThreads < rows && sources[first + i * kThreads] >= 0;
  add_up(-claimed, lost);
}

}  // namespace

void run(const Claims& job, const Context& context) {
  const int64_t rows = job.links.to_rows;
  context.check_launch(cudaMemsetAsync(job.sources, -1, (rows + 1) * sizeof(int32_t), context.stream));
  launch(claim_kernel, {ceil_div(job.links.to.count, kThreads * kLinksPerThread), kThreads}, context, job,
         context.faults);
  launch(count_kernel, {ceil_div(rows, kThreads * kRowsPerThread), kThreads}, context, job.sources, rows,
         job.lost());
}

}  // namespace mmops::cuda
