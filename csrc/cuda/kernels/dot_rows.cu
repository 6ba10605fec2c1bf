// Dot products of pairs of rows: a team of lanes to a pair, added up by shuffles in a fixed order.
#include "cuda/kernels/engines.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pack.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPacksInFlight = 4;

template <class T>
__device__ T from_lane_xor(T value, int mask) {
  if constexpr (kIsComplex<T>)
    return {from_lane_xor(value.re, mask), from_lane_xor(value.im, mask)};
  else
    return __shfl_xor_sync(kFullWarp, value, mask);
}

// Packs of several elements are for contiguous rows only.
template <class T, int kPackSize>
__global__ void __launch_bounds__(kThreads)
    dot_rows_kernel(const __grid_constant__ RowDots dots, int lanes_log2, Faults faults) {
  using Elements = Pack<T, kPackSize>;
  using Acc = Accumulator<T>;
  const int lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1), step = lanes * sizeof(Elements);
  const int64_t entry = (int64_t(blockIdx.x) * kThreads + threadIdx.x) >> lanes_log2;
  const auto fetch = [](Row row, int64_t byte) {
    return Elements::load_from(kPackSize > 1 ? row.data + byte : row.at(byte));
  };

  await_stream();
  const RowDots::Pair pair = entry < dots.b_index.count ? dots(entry, faults) : RowDots::Pair{};
  Acc sum(0);
  for (int64_t byte = lane * sizeof(Elements); pair.a && byte < dots.row_bytes;
       byte += kPacksInFlight * step) {
    Elements a[kPacksInFlight] = {}, b[kPacksInFlight] = {};
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      if (byte + p * step >= dots.row_bytes) continue;
      a[p] = fetch(pair.a, byte + p * step);
      b[p] = fetch(pair.b, byte + p * step);
    }
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p)
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sum = sum + a[p][i] * b[p][i];
  }
  for (int mask = lanes / 2; mask > 0; mask /= 2) sum = sum + from_lane_xor(sum, mask);
  if (lane == 0 && entry < dots.b_index.count) reinterpret_cast<Acc*>(dots.out)[entry] = sum;
}

template <class T, int kPackSize>
cudaError_t launch_dots(const RowDots& dots, const Context& context) {
  const int64_t lanes_wanted = ceil_div(dots.row_bytes, sizeof(T) * kPackSize * 2);
  const int lanes_log2 = bit_width(lesser<int64_t>(greater<int64_t>(lanes_wanted, 1), kWarpSize) - 1);
  return launch(dot_rows_kernel<T, kPackSize>,
                {ceil_div(dots.b_index.count << lanes_log2, kThreads), kThreads}, context.stream, dots,
                lanes_log2, context.faults);
}

}  // namespace

cudaError_t dot_rows(const RowDots& dots, const Context& context) {
  return visit_dtype(dots.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    if constexpr (std::is_integral_v<T>) {
      return cudaErrorInvalidValue;  // only derivatives take dot products
    } else {
      const Access access = dots.a.access() | dots.b.access();
      if constexpr (kIsTuned<T>)
        if (access.contiguous && access.width() == kWordBytes)
          return launch_dots<T, kWordBytes / sizeof(T)>(dots, context);
      return launch_dots<T, 1>(dots, context);
    }
  });
}

}  // namespace mmops::cuda
