// The row mover. A block resolves a few moves, one to a thread, and then all its threads carry them out.
#include "cuda/kernels/carriers.cuh"
#include "cuda/kernels/engines.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pack.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 256;
// Up to this size a launch does not fill the device, and its blocks should be as many as can be.
constexpr int64_t kSmallBytes = 32 << 20;
constexpr int64_t kShortRowBytes = 2 << 10, kLeastForeseenBytes = 1 << 10;

// A transform has a factor for each move, which is looked up with it.
struct Unchanged {
  struct Factor {};

  __device__ Factor factor(int64_t) const { return {}; }

  template <class Value>
  __device__ static Value apply(Value word, Factor) {
    return word;
  }
};

template <class T>
struct Scaled {
  using Factor = Accumulator<T>;

  Weights weights;

  __device__ Factor factor(int64_t move) const { return move < weights.count ? weights.get<T>(move) : 0; }

  template <class Value>
  __device__ static Value apply(Value word, Factor weight) {
    using Elements = Pack<T, sizeof(Value) / sizeof(T)>;
    return Elements::of([&](int i) { return weight * Elements{word}[i]; }).bits;
  }
};

template <class Carrier, class Transform>
struct Resolved {
  typename Carrier::Source from;
  typename Carrier::Target to, clear;
  typename Transform::Factor factor;
};

// The words of all the moves form one sequence, of which each block takes an equal share.
struct Tiling {
  int64_t moves;
  int64_t first_word, words;  // of each move: at least one, since even a row of no width is resolved
  int capacity;
  Divisor pitch;  // between moves, among a block's items

  Tiling(int64_t moves, Span slab, int most)
      : moves(moves),
        first_word(slab.begin),
        words(greater<int64_t>(slab.size(), 1)),
        capacity(most),
        pitch(lesser<int64_t>(words, most)) {
    // Short rows stay whole, which costs little and saves resolving them twice.
    if (words * 8 <= most) capacity = lesser<int>(most / words, kThreads) * words;
  }

  int64_t blocks() const { return ceil_div(moves * words, capacity); }
  int most_moves() const { return lesser<int>(pitch.quotient(capacity) + 2, kThreads); }

  // Item i is word `i % pitch` of the block's move `i / pitch`, whose first move leaves out `skipped` words.
  struct Tile {
    int64_t first_move, skipped;
    uint32_t begin, end;
  };

  __device__ Tile tile() const {
    const uint64_t first = uint64_t(blockIdx.x) * capacity, move = first / words, word = first - move * words;
    const uint32_t begin = pitch.value() - lesser<int64_t>(words - word, pitch.value());
    return {int64_t(move), int64_t(word - begin), begin,
            begin + uint32_t(lesser<int64_t>(capacity, moves * words - first))};
  }
};

// To write part of a sector, L2 must first read it. Asking early gains over 10 points of copy speed on an
// H100.
__device__ __forceinline__ void prefetch_ragged_ends(Row row, int64_t bytes) {
  if (!row || row.axes->rank > 1) return;
  if (reinterpret_cast<uintptr_t>(row.data) % kSectorBytes != 0) prefetch_to_l2(row.data);
  if (reinterpret_cast<uintptr_t>(row.data + bytes) % kSectorBytes != 0) prefetch_to_l2(row.data + bytes - 1);
}

// A thread to a cache line. The block's last threads do it, since its first ones resolve.
__device__ __forceinline__ void prefetch_tile(const Rows& rows, const Tiling& tiling,
                                              const Tiling::Tile& tile) {
  const uint32_t item = tile.begin + (kThreads - 1 - threadIdx.x) * (kLineBytes / kWordBytes);
  if (item >= tile.end) return;
  const uint32_t move = tiling.pitch.quotient(item);
  const int64_t word = item - move * tiling.pitch.value() + (move == 0 ? tile.skipped : 0);
  prefetch_to_l2(rows[tile.first_move + move].data + word * kWordBytes);
}

template <class Route, class Carrier, class Transform>
__global__ void __launch_bounds__(kThreads)
    move_rows_kernel(const __grid_constant__ Route route, Carrier carrier,
                     const __grid_constant__ Transform transform, Tiling tiling, Faults faults) {
  extern __shared__ uint4 shared_memory[];
  using Ticket = Resolved<Carrier, Transform>;
  auto* tickets = reinterpret_cast<Ticket*>(shared_memory);
  const Tiling::Tile tile = tiling.tile();

  await_stream();
  if constexpr (std::is_same_v<Carrier, Foreseen>) prefetch_tile(*route.foreseen(), tiling, tile);
  if (threadIdx.x * tiling.pitch.value() < tile.end) {
    const auto factor = transform.factor(tile.first_move + threadIdx.x);
    const Move move = route(tile.first_move + threadIdx.x, faults);
    if constexpr (Route::kScatters) prefetch_ragged_ends(move.to, carrier.row_bytes);
    const int64_t skipped = tiling.first_word + (threadIdx.x == 0 ? tile.skipped : 0);
    tickets[threadIdx.x] = {carrier.source(move, skipped), carrier.target(move.to, skipped),
                            carrier.target(move.clear, skipped), factor};
  }
  if (carrier.row_bytes == 0) return;
  __syncthreads();

  MMOPS_KEEP_LOOP
  for (uint32_t first = tile.begin + threadIdx.x; first < tile.end;
       first += kThreads * Carrier::kWordsPerThread) {
    const auto for_each_word = [&](auto body) {
#pragma unroll
      for (int step = 0; step < Carrier::kWordsPerThread; ++step) {
        const uint32_t item = first + step * kThreads, move = tiling.pitch.quotient(item);
        if (item < tile.end) body(step, tickets[move], item - move * tiling.pitch.value());
      }
    };

    typename Carrier::Loaded loaded[Carrier::kWordsPerThread] = {};
    for_each_word([&](int step, const Ticket& ticket, int word) {
      if (ticket.from.data) loaded[step] = carrier.fetch(ticket.from, ticket.to, word);
    });
    for_each_word([&](int step, const Ticket& ticket, int word) {
      typename Carrier::Value value{};
      if (ticket.from.data)
        value = Transform::apply(carrier.value(ticket.from, ticket.to, word, loaded[step]), ticket.factor);
      if (ticket.to.data) carrier.put(ticket.to, word, value);
      if constexpr (Route::kClears)
        if (ticket.clear.data) carrier.put(ticket.clear, word, {});
    });
  }
}

template <class Route>
struct Mover {
  // A block has no row in flight while it resolves, so the longer that takes, the more it should move: 8, 16
  // or 32 KiB. Otherwise smaller is better, since the last blocks finish alone. On an H100 streaming accesses
  // take `dispatch` from 88% of copy speed to 92%. Scatters and narrower words lose by them.
  using Wide = Aligned<16, Route::kLookups == 1 ? 2 : 4, !Route::kScatters>;

  const Route& route;
  const Cargo& cargo;
  const Context& context;
  const Access access = route.access();

  // How many times a block of a large launch fills its threads.
  template <class Carrier>
  static int rounds_of(const Carrier&) {
    return Route::kLookups > 2 ? 2 : 1;
  }
  // Short misaligned rows gain 4 points from a second round. Scattered ones lose 10.
  static int rounds_of(const Realigned& carrier) {
    return Route::kLookups > 2 || (!Route::kScatters && carrier.row_bytes < kShortRowBytes) ? 2 : 1;
  }
  // A round of narrow words is a few KiB. With four, a gather of every other bfloat16 takes a fifth less
  // time.
  template <int kBytes>
  static int rounds_of(const Strided<kBytes>&) {
    return kBytes <= 4 ? 4 : Route::kLookups > 2 ? 2 : 1;
  }

  template <class Carrier, class Transform = Unchanged>
  cudaError_t with(const Transform& transform = {}) const {
    const Carrier carrier{cargo.row_bytes};
    const int rounds = route.moves() * cargo.row_bytes > kSmallBytes ? rounds_of(carrier) : 1;
    const int64_t words = carrier.words(),
                  slab = access.contiguous
                             ? words
                             : access.slab_bytes(cargo.row_bytes) / int(sizeof(typename Carrier::Value));
    int64_t first = 0;
    do {
      const Tiling tiling(route.moves(), {first, lesser(first + slab, words)},
                          kThreads * Carrier::kWordsPerThread * rounds);
      const Grid grid{tiling.blocks(), kThreads, tiling.most_moves() * sizeof(Resolved<Carrier, Transform>)};
      if (const auto error = launch(move_rows_kernel<Route, Carrier, Transform>, grid, context.stream, route,
                                    carrier, transform, tiling, context.faults))
        return error;
    } while ((first += slab) < words);
    return cudaSuccess;
  }

  // Shorter rows are mostly ends.
  bool worth_realigning() const { return access.contiguous && cargo.row_bytes >= 4 * kWordBytes; }

  cudaError_t copy() const {
    if (access.contiguous && access.width() == 16) {
      if constexpr (Route::kScatters)
        if (route.foreseen() && cargo.row_bytes >= kLeastForeseenBytes) return with<Foreseen>();
      return with<Wide>();
    }
    if (access.contiguous && access.width() == 8) return with<Aligned<8, 8, false>>();
    if (worth_realigning()) return with<Realigned>();
    return with_width(access.width(), [&](auto width) { return with<Strided<width>>(); });
  }

  template <class T>
  cudaError_t scale() const {
    if constexpr (std::is_integral_v<T>) {
      return cudaErrorInvalidValue;  // only derivatives scale
    } else {
      const Scaled<T> scaled{cargo.weights};
      if constexpr (kIsTuned<T>) {
        if (access.contiguous && access.width() == 16) return with<Wide>(scaled);
        if (worth_realigning()) return with<Realigned>(scaled);
      }
      return with<Strided<sizeof(T)>>(scaled);
    }
  }
};

}  // namespace

cudaError_t move_rows(const Route& any_route, const Cargo& cargo, const Context& context) {
  return std::visit(
      [&](const auto& route) {
        using Route = std::decay_t<decltype(route)>;
        const Mover<Route> mover{route, cargo, context};
        if constexpr (Route::kScales)
          if (cargo.weights)
            return visit_dtype(cargo.dtype, [&](auto type) {
              return mover.template scale<typename decltype(type)::type>();
            });
        return mover.copy();
      },
      any_route);
}

}  // namespace mmops::cuda
