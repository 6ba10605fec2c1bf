// The row mover. A block resolves a few moves (calls the route), one to a thread, and then all its threads
// copy those rows.
#pragma once

#include "cuda/move/accessors.cuh"
#include "cuda/move/policy.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/vec.cuh"

namespace mmops::cuda {
namespace move_rows {

// A transform is applied to each vector on its way, with a factor that is looked up for each move.
struct Unchanged {
  struct Factor {};

  __device__ Factor factor(int64_t) const { return {}; }

  template <class Value>
  __device__ static Value apply(Value vec, Factor) {
    return vec;
  }
};

template <class T>
struct Scaled {
  using Factor = Accumulator<T>;

  Weights weights;

  __device__ Factor factor(int64_t move) const { return move < weights.count ? weights.get<T>(move) : 0; }

  template <class Value>
  __device__ static Value apply(Value vec, Factor weight) {
    using Elements = Vec<T, sizeof(Value) / sizeof(T)>;
    return Elements::of([&](int i) { return weight * Elements{vec}[i]; }).bits;
  }
};

template <class Accessor, class Transform>
struct ResolvedMove {
  typename Accessor::Source from;
  typename Accessor::Target to, clear;
  typename Transform::Factor factor;
};

// The vectors of all the moves form one sequence, of which each block takes an equal share.
struct Tiling {
  int64_t moves;
  int64_t first_vec, vecs;  // of each move: at least one, since even a row of no width is resolved
  int capacity;             // the vectors of one block
  FastDivmod pitch;         // between moves, among a block's items

  Tiling(int64_t moves, Span slab, int most)
      : moves(moves),
        first_vec(slab.begin),
        vecs(max<int64_t>(slab.size(), 1)),
        capacity(most),
        pitch(min<int64_t>(vecs, most)) {
    // Short rows stay whole, which costs little and saves resolving them twice.
    if (vecs * 8 <= most) capacity = min<int>(most / vecs, kThreads) * vecs;
  }

  int64_t blocks() const { return ceil_div(moves * vecs, capacity); }
  int most_moves() const { return min<int>(pitch.div(capacity) + 2, kThreads); }

  // Item i is vector `i % pitch` of the block's move `i / pitch`. In the first move, add `skipped` to that.
  struct Tile {
    int64_t first_move, skipped;
    uint32_t begin, end;
  };

  __device__ Tile tile() const {
    const uint64_t first = uint64_t(blockIdx.x) * capacity, move = first / vecs, vec = first - move * vecs;
    const uint32_t begin = pitch.divisor() - min<int64_t>(vecs - vec, pitch.divisor());
    return {int64_t(move), int64_t(vec - begin), begin,
            begin + uint32_t(min<int64_t>(capacity, moves * vecs - first))};
  }
};

// To write part of a sector, L2 must first read it. Prefetching gains over 10 points of H100 copy speed.
__device__ __forceinline__ void prefetch_ragged_ends(Row row, int64_t bytes) {
  if (!row || row.axes->rank > 1) return;
  if (reinterpret_cast<uintptr_t>(row.data) % kSectorBytes != 0) prefetch_to_l2(row.data);
  if (reinterpret_cast<uintptr_t>(row.data + bytes) % kSectorBytes != 0) prefetch_to_l2(row.data + bytes - 1);
}

// Prefetches the block's source rows, a cache line to a thread. It starts from the last thread, because the
// first ones are busy resolving moves.
__device__ __forceinline__ void prefetch_tile(const Rows& rows, const Tiling& tiling,
                                              const Tiling::Tile& tile) {
  const uint32_t item = tile.begin + (kThreads - 1 - threadIdx.x) * (kLineBytes / kVecBytes);
  if (item >= tile.end) return;
  const uint32_t move = tiling.pitch.div(item);
  const int64_t vec = item - move * tiling.pitch.divisor() + (move == 0 ? tile.skipped : 0);
  prefetch_to_l2(rows[tile.first_move + move].data + vec * kVecBytes);
}

template <class Route, class Accessor, class Transform>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    kernel(const __grid_constant__ Route route, Accessor accessor,
           const __grid_constant__ Transform transform, Tiling tiling, Faults faults) {
  extern __shared__ uint4 shared_memory[];
  using Resolved = ResolvedMove<Accessor, Transform>;
  auto* moves = reinterpret_cast<Resolved*>(shared_memory);
  const Tiling::Tile tile = tiling.tile();

  pdl_wait();
  if constexpr (std::is_same_v<Accessor, PrefetchedAccessor>)
    prefetch_tile(*route.prefetched(), tiling, tile);
  if (threadIdx.x * tiling.pitch.divisor() < tile.end) {
    const auto factor = transform.factor(tile.first_move + threadIdx.x);
    const Move move = route(tile.first_move + threadIdx.x, faults);
    if constexpr (Route::kScatters) prefetch_ragged_ends(move.to, accessor.row_bytes);
    const int64_t skipped = tiling.first_vec + (threadIdx.x == 0 ? tile.skipped : 0);
    moves[threadIdx.x] = {accessor.source(move, skipped), accessor.target(move.to, skipped),
                          accessor.target(move.clear, skipped), factor};
  }
  if (accessor.row_bytes == 0) return;
  __syncthreads();

  MMOPS_KEEP_LOOP
  for (uint32_t first = tile.begin + threadIdx.x; first < tile.end;
       first += kThreads * Accessor::kVecsPerThread) {
    const auto for_each_vec = [&](auto body) {
#pragma unroll
      for (int step = 0; step < Accessor::kVecsPerThread; ++step) {
        const uint32_t item = first + step * kThreads, move = tiling.pitch.div(item);
        if (item < tile.end) body(step, moves[move], item - move * tiling.pitch.divisor());
      }
    };

    typename Accessor::Loaded loaded[Accessor::kVecsPerThread] = {};
    for_each_vec([&](int step, const Resolved& move, int vec) {
      if (move.from.data) loaded[step] = accessor.fetch(move.from, move.to, vec);
    });
    for_each_vec([&](int step, const Resolved& move, int vec) {
      typename Accessor::Value value{};
      if (move.from.data)
        value = Transform::apply(accessor.value(move.from, move.to, vec, loaded[step]), move.factor);
      if (move.to.data) accessor.put(move.to, vec, value);
      if constexpr (Route::kClears)
        if (move.clear.data) accessor.put(move.clear, vec, {});
    });
  }
}

template <class Route>
struct Mover {
  // A block has no row in flight while it resolves, so the longer that takes, the more it should move: 8, 16
  // or 32 KiB. Otherwise smaller is better, since the last blocks finish alone. On an H100 streaming accesses
  // take `dispatch` from 88% of copy speed to 92%. Scatters and narrower vectors lose by them.
  using Wide = AlignedAccessor<16, Route::kLookups == 1 ? 2 : 4, !Route::kScatters>;

  const Route& route;
  const MoveParams& params;
  const Context& context;
  const Access access = route.access();
  const Policy policy = policy_for(context.device);

  // How many rounds a block makes in a large launch. In a round, each thread moves kVecsPerThread vectors.
  template <class Accessor>
  int rounds_of(const Accessor&) const {
    return Route::kLookups > 2 ? 2 : 1;
  }
  int rounds_of(const ShiftedAccessor& accessor) const {
    return Route::kLookups > 2 || (!Route::kScatters && accessor.row_bytes < policy.short_row_bytes) ? 2 : 1;
  }
  // A round of narrow vectors is a few KiB. Four rounds cut a gather of every other bfloat16 by a fifth.
  template <int kBytes>
  int rounds_of(const StridedAccessor<kBytes>&) const {
    return kBytes <= 4 ? 4 : Route::kLookups > 2 ? 2 : 1;
  }

  template <class Accessor, class Transform = Unchanged>
  void with(const Transform& transform = {}) const {
    const Accessor accessor{params.row_bytes};
    const int rounds = route.moves() * params.row_bytes > policy.small_bytes ? rounds_of(accessor) : 1;
    const int64_t vecs = accessor.vecs(),
                  slab = access.contiguous ? vecs
                                           : access.slab_bytes(params.row_bytes, policy.cached_bytes) /
                                                 int(sizeof(typename Accessor::Value));
    int64_t first = 0;
    do {
      const Tiling tiling(route.moves(), {first, min(first + slab, vecs)},
                          kThreads * Accessor::kVecsPerThread * rounds);
      const LaunchShape grid{tiling.blocks(), kThreads,
                             tiling.most_moves() * sizeof(ResolvedMove<Accessor, Transform>)};
      launch(kernel<Route, Accessor, Transform>, grid, context, route, accessor, transform, tiling,
             context.faults);
    } while ((first += slab) < vecs);
  }

  bool is_worth_shifting() const { return access.contiguous && params.row_bytes >= policy.min_shifted_bytes; }

  void copy() const {
    if (access.contiguous && access.width() == 16) {
      if constexpr (Route::kScatters)
        if (route.prefetched() && params.row_bytes >= policy.min_prefetched_bytes)
          return with<PrefetchedAccessor>();
      if constexpr (std::is_same_v<Route, GatherRoute>)
        if (route.to.count >= 2 * route.from.count) return with<RereadAccessor>();
      return with<Wide>();
    }
    if (access.contiguous && access.width() == 8) return with<AlignedAccessor<8, 8, false>>();
    if (is_worth_shifting()) return with<ShiftedAccessor>();
    return with_width(access.width(), [&](auto width) { return with<StridedAccessor<width>>(); });
  }

  template <class T>
  void scale() const {
    if constexpr (std::is_integral_v<T>) {
      context.check_launch(cudaErrorInvalidValue);  // only derivatives scale
    } else {
      const Scaled<T> scaled{params.weights};
      if constexpr (kIsModelFloat<T>) {
        if (access.contiguous && access.width() == 16) return with<Wide>(scaled);
        if (is_worth_shifting()) return with<ShiftedAccessor>(scaled);
      }
      return with<StridedAccessor<sizeof(T)>>(scaled);
    }
  }
};

}  // namespace move_rows

template <class Route>
void run(const MoveRows<Route>& job, const Context& context) {
  const move_rows::Mover<Route> mover{job.route, job.params, context};
  if constexpr (Route::kScales)
    if (job.params.weights)
      return visit_dtype(job.params.dtype,
                         [&](auto type) { mover.template scale<typename decltype(type)::type>(); });
  mover.copy();
}

}  // namespace mmops::cuda
