// Dot products of pairs of rows: a team of lanes to a pair, added up by shuffles in a fixed order.
#include "common/reduce/dot_rows.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/unaligned.cuh"
#include "cuda/primitives/vec.cuh"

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

// An accessor loads the vector at `byte` of a row in two steps, so that several can be in flight. Teams are
// sized to give a lane kVecsPerLane. With only two, misaligned rows of 154 bytes take 65% longer on an H100.

// Rows whose runs are made of aligned vectors.
template <class T, int kSize_, bool kIsContiguous = false>
struct AlignedAccessor {
  static constexpr int kSize = kSize_, kInFlight = 4, kVecsPerLane = 4;
  using Loaded = Vec<T, kSize>;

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
struct ShiftedAccessor {
  static constexpr int kSize = kVecBytes / sizeof(T), kInFlight = 2, kVecsPerLane = 8;
  using Loaded = Straddle;

  const Rows& rows;
  const char* row;
  int64_t row_bytes;

  __device__ Part part(int64_t byte) const { return Part::between<int64_t>(0, row_bytes - byte); }
  __device__ Unaligned vec(int64_t byte) const {
    return Unaligned::within(rows.bounds, row + byte, part(byte));
  }

  __device__ Loaded start(int64_t byte) const { return vec(byte).start(); }
  __device__ Vec<T, kSize> finish(int64_t byte, const Loaded& loaded) const {
    return {vec(byte).template finish<sizeof(T)>(loaded)};
  }
  __device__ bool holds(int64_t byte, int i) const { return int(i * sizeof(T)) < part(byte).end; }
};

template <class T, class Accessor>
__global__ void __launch_bounds__(kThreads)
    dot_rows_kernel(const __grid_constant__ RowDots dots, int lanes_log2, Faults faults) {
  using Acc = Accumulator<T>;
  constexpr int kVecBytes = Accessor::kSize * sizeof(T);
  const int lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1), step = lanes * kVecBytes;
  const int64_t entry = (int64_t(blockIdx.x) * kThreads + threadIdx.x) >> lanes_log2;

  pdl_wait();
  const RowDots::Pair pair = entry < dots.b_index.count ? dots(entry, faults) : RowDots::Pair{};
  const Accessor a{dots.a, pair.a.data, dots.row_bytes}, b{dots.b, pair.b.data, dots.row_bytes};
  Acc sum(0);
  MMOPS_KEEP_LOOP
  for (int64_t first = lane * kVecBytes; pair.a && first < dots.row_bytes;
       first += Accessor::kInFlight * step) {
    const auto for_each_vec = [&](auto f) {
#pragma unroll
      for (int p = 0; p < Accessor::kInFlight; ++p)
        if (first + p * step < dots.row_bytes) f(p, first + p * step);
    };
    typename Accessor::Loaded from_a[Accessor::kInFlight] = {}, from_b[Accessor::kInFlight] = {};
    for_each_vec([&](int p, int64_t byte) { from_a[p] = a.start(byte), from_b[p] = b.start(byte); });
    for_each_vec([&](int p, int64_t byte) {
      const auto x = a.finish(byte, from_a[p]), y = b.finish(byte, from_b[p]);
#pragma unroll
      for (int i = 0; i < Accessor::kSize; ++i)
        if (a.holds(byte, i)) sum = sum + x[i] * y[i];
    });
  }
  for (int mask = lanes / 2; mask > 0; mask /= 2) sum = sum + from_lane_xor(sum, mask);
  if (lane == 0 && entry < dots.b_index.count) reinterpret_cast<Acc*>(dots.out)[entry] = sum;
}

template <class T, class Accessor>
void launch_dots(const RowDots& dots, const Context& context) {
  const int64_t lanes_wanted = ceil_div(dots.row_bytes, sizeof(T) * Accessor::kSize * Accessor::kVecsPerLane);
  const int lanes_log2 = bit_width(min<int64_t>(max<int64_t>(lanes_wanted, 1), kWarpSize) - 1);
  launch(dot_rows_kernel<T, Accessor>, {ceil_div(dots.b_index.count << lanes_log2, kThreads), kThreads},
         context, dots, lanes_log2, context.faults);
}

}  // namespace

void run(const RowDots& dots, const Context& context) {
  visit_dtype(dots.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    if constexpr (std::is_integral_v<T>) {
      context.check_launch(cudaErrorInvalidValue);  // only derivatives take dot products
    } else {
      const Access access = dots.a.access() | dots.b.access();
      if constexpr (kIsModelFloat<T>) {
        constexpr int kSize = kVecBytes / sizeof(T);
        if (access.width() == kVecBytes)
          return access.contiguous ? launch_dots<T, AlignedAccessor<T, kSize, true>>(dots, context)
                                   : launch_dots<T, AlignedAccessor<T, kSize>>(dots, context);
        if (access.contiguous && dots.row_bytes >= 2 * kVecBytes)
          return launch_dots<T, ShiftedAccessor<T>>(dots, context);
      }
      return launch_dots<T, AlignedAccessor<T, 1>>(dots, context);
    }
  });
}

}  // namespace mmops::cuda
