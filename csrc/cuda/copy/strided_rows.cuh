// A strided copy with long rows, straight from source to target.
#pragma once

#include "common/copy/row_plan.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/unaligned.cuh"

namespace mmops::cuda::strided_rows {

constexpr int kThreads = 256;
constexpr int kVecsPerThread = 2;

// A thread writes aligned vectors of the target. Unless kAligned, see Note [Straddling loads].
template <bool kAligned, class Sources, class Targets>
__global__ void __launch_bounds__(kThreads)
    kernel(const __grid_constant__ RowPlan plan, const FastDivmod vecs,
           const __grid_constant__ Sources sources, const __grid_constant__ Targets targets) {
  pdl_wait();
  struct {
    char* target;
    Unaligned source;
    Straddle loaded;
  } moves[kVecsPerThread] = {};

#pragma unroll
  for (int i = 0; i < kVecsPerThread; ++i) {
    auto& move = moves[i];
    const uint32_t index = (blockIdx.x * kVecsPerThread + i) * kThreads + threadIdx.x;
    const uint32_t row = vecs.div(index);
    if (row >= plan.rows.count()) continue;
    const Offset at = plan.rows[row];
    char *tensor = sources[at.tensor], *target = targets[at.tensor] + at.target;
    const int64_t byte =
        int64_t(index - row * vecs.divisor()) * kVecBytes - (kAligned ? 0 : misalignment(target));
    if (!kAligned && byte >= plan.row_bytes) continue;
    move.target = target + byte;
    if constexpr (kAligned) {
      move.loaded.low = load<uint4>(tensor + at.source + byte);
    } else {
      move.source = Unaligned::within({tensor, tensor + plan.source_span}, tensor + at.source + byte,
                                      Part::between(-byte, plan.row_bytes - byte));
      move.loaded = move.source.start();
    }
  }
#pragma unroll
  for (const auto& move : moves) {
    if (!move.target) continue;
    if constexpr (kAligned)
      store(move.target, move.loaded.low);
    else
      store_part(move.target, move.source.finish(move.loaded), move.source.part);
  }
}

template <class Sources, class Targets>
void run(const RowPlan& plan, const Sources& sources, const Targets& targets, const Context& context) {
  const LaunchShape grid{ceil_div(int64_t(plan.rows.count()) * plan.vecs, kThreads * kVecsPerThread),
                         kThreads};
  launch(plan.aligned ? kernel<true, Sources, Targets> : kernel<false, Sources, Targets>, grid, context, plan,
         FastDivmod(plan.vecs), sources, targets);
}

}  // namespace mmops::cuda::strided_rows
