// A strided copy with long rows, straight from source to target.
#pragma once

#include "common/row_plan.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/unaligned.cuh"

namespace mmops::cuda::strided_rows {

constexpr int kThreads = 256;
constexpr int kWordsPerThread = 2;

// A thread writes aligned words of the target. Unless kAligned, see Note [Straddling loads].
template <bool kAligned, class Sources, class Targets>
__global__ void __launch_bounds__(kThreads)
    kernel(const __grid_constant__ RowPlan plan, const Divisor words, const __grid_constant__ Sources sources,
           const __grid_constant__ Targets targets) {
  await_stream();
  struct {
    char* target;
    Unaligned source;
    Straddle loaded;
  } moves[kWordsPerThread] = {};

#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    auto& move = moves[i];
    const uint32_t index = (blockIdx.x * kWordsPerThread + i) * kThreads + threadIdx.x;
    const uint32_t row = words.quotient(index);
    if (row >= plan.rows.count()) continue;
    const Offset at = plan.rows[row];
    char *tensor = sources[at.tensor], *target = targets[at.tensor] + at.target;
    const int64_t byte =
        int64_t(index - row * words.value()) * kWordBytes - (kAligned ? 0 : misalignment(target));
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
cudaError_t run(const RowPlan& plan, const Sources& sources, const Targets& targets, cudaStream_t stream) {
  const Grid grid{ceil_div(int64_t(plan.rows.count()) * plan.words, kThreads * kWordsPerThread), kThreads};
  return launch(plan.aligned ? kernel<true, Sources, Targets> : kernel<false, Sources, Targets>, grid, stream,
                plan, Divisor(plan.words), sources, targets);
}

}  // namespace mmops::cuda::strided_rows
