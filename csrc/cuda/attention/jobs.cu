// The work round an attention library's calls.
#include "common/attention/merge.h"
#include "common/attention/sequences.h"
#include "common/attention/steps.h"
#include "cuda/map/for_each.cuh"
#include "cuda/primitives/vec.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / kWarpSize;

// Each block checks every offset, which spares a second launch. They share out the rest.
__global__ void __launch_bounds__(kThreads, kNoSpills)
    check_sequences_kernel(const __grid_constant__ CheckSequences job, Faults faults) {
  pdl_wait();
  bool are_sound = true;
  for (int64_t s = threadIdx.x; s <= job.count(); s += kThreads) are_sound &= job.is_sound(s, faults);
  const Span if_sound = job.covered(true);  // loaded beside the others
  are_sound = __syncthreads_and(are_sound);

  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  for (int64_t s = thread; s <= job.lists.capacity; s += gridDim.x * kThreads) job.list(s, are_sound);
  const Span covered = are_sound ? if_sound : job.covered(false);
  for (int64_t i = thread / kWarpSize; i < job.rows - covered.size(); i += gridDim.x * kWarps)
    job.clear(i, covered, threadIdx.x % kWarpSize, kWarpSize);
}

}  // namespace

void run(const CheckSequences& job, const Context& context) {
  const int64_t wanted =
      job.cleared[0].data ? ceil_div(job.rows, kWarps) : ceil_div(job.lists.capacity + 1, kThreads);
  launch(check_sequences_kernel, {min<int64_t>(max<int64_t>(wanted, 1), context.device.sm_count), kThreads},
         context, job, context.faults);
}

void run(const MergeRows& job, const Context& context) {
  visit_float(job.dtype, [&](auto type) {
    using Step = MergeHead<typename decltype(type)::type>;
    run(ForEach<Step>{Step{job}, job.steps()}, context);
  });
}

template void run(const ForEach<FindRuns>&, const Context&);
template void run(const ForEach<MaskPairs>&, const Context&);
template void run(const ForEach<SelectShortRuns>&, const Context&);
template void run(const ForEach<ListLongRuns>&, const Context&);

}  // namespace mmops::cuda
