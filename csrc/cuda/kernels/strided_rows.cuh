// A strided copy with long rows, straight from source to target.
#pragma once

#include "common/row_plan.h"
#include "cuda/kernels/access.cuh"
#include "cuda/kernels/launch.cuh"

namespace mmops::cuda::strided_rows {

constexpr int kThreads = 256;
constexpr int kWordsPerThread = 2;

// A thread writes aligned words of the target. Unless kAligned, each comes from two words of the source, the
// second of which its neighbour loads too.
template <bool kAligned, class Sources, class Targets>
__global__ void __launch_bounds__(kThreads)
    kernel(const __grid_constant__ RowPlan plan, const Divisor words, const __grid_constant__ Sources sources,
           const __grid_constant__ Targets targets) {
  await_stream();
  struct {
    char* target;
    uint4 low, high;
    int shift, begin, end;  // Bytes [begin, end) of the target's word belong to the row.
  } moves[kWordsPerThread] = {};

#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    auto& move = moves[i];
    const uint32_t index = (blockIdx.x * kWordsPerThread + i) * kThreads + threadIdx.x;
    const uint32_t row = words.quotient(index);
    if (row >= plan.rows.count()) continue;
    const Offset at = plan.rows[row];
    char* target = targets[at.tensor] + at.target;
    const int64_t byte =
        int64_t(index - row * words.value()) * kWordBytes - (kAligned ? 0 : misalignment(target));
    const char* source = sources[at.tensor] + at.source + byte;
    move.target = target + byte;
    if constexpr (kAligned) {
      move.end = kWordBytes;
      move.low = load<uint4>(source);
    } else {
      // The row's bounds, seen from this word and clamped to what two words can reach.
      move.begin = greater<int64_t>(-byte, -kWordBytes);
      move.end = lesser<int64_t>(plan.row_bytes - byte, 2 * kWordBytes);
      move.shift = misalignment(source);
      const int begin = move.begin + move.shift, end = move.end + move.shift;
      source -= move.shift;
      move.low = load_part(source, begin, end);
      if (move.shift != 0) move.high = load_part(source + kWordBytes, begin - kWordBytes, end - kWordBytes);
    }
  }
#pragma unroll
  for (const auto& move : moves) {
    if (move.end <= 0) continue;
    if constexpr (kAligned) {
      store(move.target, move.low);
    } else {
      store_part(move.target, shift_bytes(move.low, move.high, move.shift), move.begin, move.end);
    }
  }
}

template <class Sources, class Targets>
cudaError_t run(const RowPlan& plan, const Sources& sources, const Targets& targets, cudaStream_t stream) {
  const Grid grid{ceil_div(int64_t(plan.rows.count()) * plan.words, kThreads * kWordsPerThread), kThreads};
  return launch(plan.aligned ? kernel<true, Sources, Targets> : kernel<false, Sources, Targets>, grid, stream,
                plan, Divisor(plan.words), sources, targets);
}

}  // namespace mmops::cuda::strided_rows
