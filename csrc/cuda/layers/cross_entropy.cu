// The two passes over a block of logits. Both take a few vectors to a thread at a time.
#include <cfloat>
#include <cub/block/block_reduce.cuh>

#include "common/layers/cross_entropy.h"
#include "cuda/layers/arithmetic.cuh"
#include "cuda/layers/policy.h"
#include "cuda/primitives/unaligned.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = layers::kLossThreads, kVecs = layers::kLossVecs;

// One thread's logits within a tile of a row, capped. Those past the row's end are -inf.
template <class T, bool kIsCapped>
struct Tile {
  using Acc = Accumulator<T>;
  static constexpr int kSize = kVecBytes / sizeof(T), kColumns = kThreads * kVecs * kSize;
  using Elements = Vec<T, kSize>;

  Acc logits[kVecs][kSize];

  __device__ static int column(int v) { return (v * kThreads + threadIdx.x) * kSize; }

  __device__ Tile(const LogitBlock& block, const T* first, int width) {
    Elements vecs[kVecs] = {};
#pragma unroll
    for (int v = 0; v < kVecs; ++v)
      if (column(v) + kSize <= width) vecs[v] = {load<typename Elements::Bits>(first + column(v))};
#pragma unroll
    for (int v = 0; v < kVecs; ++v) {
      const int left = width - column(v);
      if (0 < left && left < kSize)
        vecs[v] = {
            load_bytewise(reinterpret_cast<const char*>(first + column(v)), {0, int(left * sizeof(T))})};
      for (int i = 0; i < kSize; ++i) logits[v][i] = kIsCapped ? block.capped(vecs[v][i]) : vecs[v][i];
      if (left < kSize)
        for (int i = 0; i < kSize; ++i) logits[v][i] = i < left ? logits[v][i] : -INFINITY;
    }
  }
};

// A block of threads to a row.
template <class T, bool kIsCapped>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    losses_kernel(const __grid_constant__ ClassLosses job, Faults faults) {
  using Acc = Accumulator<T>;
  using Logits = Tile<T, kIsCapped>;
  using BlockReduce = cub::BlockReduce<ExpSum<Acc>, kThreads>;
  __shared__ typename BlockReduce::TempStorage scratch;
  const LogitBlock& block = job.logits;

  pdl_wait();
  ExpSum<Acc> total{-FLT_MAX, 0};  // a finite top, so that -inf gives 0 and not NaN
  MMOPS_KEEP_LOOP
  for (int64_t first = 0; first + Logits::column(0) < block.width; first += Logits::kColumns) {
    const Logits tile(block, block.row<T>(blockIdx.x) + first,
                      min<int64_t>(block.width - first, Logits::kColumns));
    Acc top = total.top;
    for (const auto& vec : tile.logits)
      for (const Acc logit : vec) top = fmax(top, logit);
    total = {top, total.sum * Math<T>::exp(total.top - top)};
    for (const auto& vec : tile.logits)
      for (const Acc logit : vec) total.sum += Math<T>::exp(logit - top);
  }
  total = BlockReduce(scratch).Reduce(total, [](ExpSum<Acc> a, ExpSum<Acc> b) { return a + b; });
  if (threadIdx.x == 0) job.finish_row<T>(blockIdx.x, total, faults);
}

// A block of threads to a tile.
template <class T, bool kIsCapped>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    gradients_kernel(const __grid_constant__ ClassGradients job, FastDivmod row_tiles) {
  using Acc = Accumulator<T>;
  using Logits = Tile<T, kIsCapped>;
  const LogitBlock& block = job.logits;
  const int64_t row = row_tiles.div(blockIdx.x),
                first = (blockIdx.x - row * row_tiles.divisor()) * Logits::kColumns;
  const int width = min<int64_t>(block.width - first, Logits::kColumns);

  pdl_wait();
  const Logits tile(block, block.row<T>(row) + first, width);
  const ExpSum<Acc> total = reinterpret_cast<const ExpSum<Acc>*>(job.sums)[row];
  const Acc grad = reinterpret_cast<const Acc*>(job.grads)[row], scale = 1 / total.sum;
  const int64_t target = block.targets[row];
  const int place = within(target - block.first - first, width) ? target - block.first - first : -1;
  T* out = reinterpret_cast<T*>(job.out) + row * block.pitch + first;
#pragma unroll
  for (int v = 0; v < kVecs; ++v) {
    const auto gradient = [&](int i) {
      const Acc logit = tile.logits[v][i];
      const Acc error = Math<T>::exp(logit - total.top) * scale - (Logits::column(v) + i == place ? 1 : 0);
      return error * (kIsCapped ? grad * block.slope(logit) : grad);
    };
    if (Logits::column(v) < width)
      store(out + Logits::column(v), block.counts(target) ? Logits::Elements::of(gradient).bits : uint4{});
  }
}

}  // namespace

void run(const ClassLosses& job, const Context& context) {
  visit_float(job.logits.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    launch(job.logits.softcap != 0 ? losses_kernel<T, true> : losses_kernel<T, false>,
           {job.logits.rows, kThreads}, context, job, context.faults);
  });
}

void run(const ClassGradients& job, const Context& context) {
  visit_float(job.logits.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const int64_t row_tiles = ceil_div(job.logits.width, Tile<T, false>::kColumns);
    launch(job.logits.softcap != 0 ? gradients_kernel<T, true> : gradients_kernel<T, false>,
           {job.logits.rows * row_tiles, kThreads}, context, job, FastDivmod(row_tiles));
  });
}

}  // namespace mmops::cuda
