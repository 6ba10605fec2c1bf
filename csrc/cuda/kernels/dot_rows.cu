// Dot products of pairs of rows: a team of lanes to a pair, added up by shuffles in a fixed order.
#include "cuda/kernels/engines.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/unaligned.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
__device__ T from_lane_xor(T value, int mask) {
  if constexpr (kIsComplex<T>)
    return {from_lane_xor(value.re, mask), from_lane_xor(value.im, mask)};
  else
    return __shfl_xor_sync(kFullWarp, value, mask);
}

// A reader takes the pack at `byte` of a row in two steps, so that several can be in flight. A team is small
// enough to give each lane kPacksPerLane. With only two, misaligned rows of 154 bytes take 65% longer on an
// H100.

// Rows whose runs are made of aligned packs.
template <class T, int kSize_, bool kIsContiguous = false>
struct AlignedReader {
  static constexpr int kSize = kSize_, kInFlight = 4, kPacksPerLane = 4;
  using Loaded = Pack<T, kSize>;

  const Rows& rows;
  const char* row;
  int64_t row_bytes;

  __device__ Loaded start(int64_t byte) const {
    return Loaded::load_from(row + (kIsContiguous ? byte : rows.inner.walk(byte)));
  }
  __device__ Loaded finish(int64_t, Loaded loaded) const { return loaded; }
  __device__ bool holds(int64_t, int) const { return true; }
};

// Contiguous rows at any alignment. See Note [Straddling loads].
template <class T>
struct ShiftedReader {
  static constexpr int kSize = kWordBytes / sizeof(T), kInFlight = 2, kPacksPerLane = 8;
  using Loaded = Straddle;

  const Rows& rows;
  const char* row;
  int64_t row_bytes;

  __device__ Part part(int64_t byte) const { return Part::between<int64_t>(0, row_bytes - byte); }
  __device__ Unaligned word(int64_t byte) const {
    return Unaligned::within(rows.bounds, row + byte, part(byte));
  }

  __device__ Loaded start(int64_t byte) const { return word(byte).start(); }
  __device__ Pack<T, kSize> finish(int64_t byte, const Loaded& loaded) const {
    return {word(byte).template finish<sizeof(T)>(loaded)};
  }
  __device__ bool holds(int64_t byte, int i) const { return int(i * sizeof(T)) < part(byte).end; }
};

template <class T, class Reader>
__global__ void __launch_bounds__(kThreads)
    dot_rows_kernel(const __grid_constant__ RowDots dots, int lanes_log2, Faults faults) {
  using Acc = Accumulator<T>;
  constexpr int kPackBytes = Reader::kSize * sizeof(T);
  const int lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1), step = lanes * kPackBytes;
  const int64_t entry = (int64_t(blockIdx.x) * kThreads + threadIdx.x) >> lanes_log2;

  await_stream();
  const RowDots::Pair pair = entry < dots.b_index.count ? dots(entry, faults) : RowDots::Pair{};
  const Reader a{dots.a, pair.a.data, dots.row_bytes}, b{dots.b, pair.b.data, dots.row_bytes};
  Acc sum(0);
  MMOPS_KEEP_LOOP
  for (int64_t first = lane * kPackBytes; pair.a && first < dots.row_bytes;
       first += Reader::kInFlight * step) {
    const auto for_each_pack = [&](auto f) {
#pragma unroll
      for (int p = 0; p < Reader::kInFlight; ++p)
        if (first + p * step < dots.row_bytes) f(p, first + p * step);
    };
    typename Reader::Loaded from_a[Reader::kInFlight] = {}, from_b[Reader::kInFlight] = {};
    for_each_pack([&](int p, int64_t byte) { from_a[p] = a.start(byte), from_b[p] = b.start(byte); });
    for_each_pack([&](int p, int64_t byte) {
      const auto x = a.finish(byte, from_a[p]), y = b.finish(byte, from_b[p]);
#pragma unroll
      for (int i = 0; i < Reader::kSize; ++i)
        if (a.holds(byte, i)) sum = sum + x[i] * y[i];
    });
  }
  for (int mask = lanes / 2; mask > 0; mask /= 2) sum = sum + from_lane_xor(sum, mask);
  if (lane == 0 && entry < dots.b_index.count) reinterpret_cast<Acc*>(dots.out)[entry] = sum;
}

template <class T, class Reader>
cudaError_t launch_dots(const RowDots& dots, const Context& context) {
  const int64_t lanes_wanted = ceil_div(dots.row_bytes, sizeof(T) * Reader::kSize * Reader::kPacksPerLane);
  const int lanes_log2 = bit_width(lesser<int64_t>(greater<int64_t>(lanes_wanted, 1), kWarpSize) - 1);
  return launch(dot_rows_kernel<T, Reader>, {ceil_div(dots.b_index.count << lanes_log2, kThreads), kThreads},
                context.stream, dots, lanes_log2, context.faults);
}

}  // namespace

cudaError_t dot_rows(const RowDots& dots, const Context& context) {
  return visit_dtype(dots.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    if constexpr (std::is_integral_v<T>) {
      return cudaErrorInvalidValue;  // only derivatives take dot products
    } else {
      const Access access = dots.a.access() | dots.b.access();
      if constexpr (kIsTuned<T>) {
        constexpr int kSize = kWordBytes / sizeof(T);
        if (access.width() == kWordBytes)
          return access.contiguous ? launch_dots<T, AlignedReader<T, kSize, true>>(dots, context)
                                   : launch_dots<T, AlignedReader<T, kSize>>(dots, context);
        if (access.contiguous && dots.row_bytes >= 2 * kWordBytes)
          return launch_dots<T, ShiftedReader<T>>(dots, context);
      }
      return launch_dots<T, AlignedReader<T, 1>>(dots, context);
    }
  });
}

}  // namespace mmops::cuda
