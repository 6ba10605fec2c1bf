// The row mover. A block resolves a few moves, one to a thread, and then all its threads carry them out.
#include "cuda/kernels/engines.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pack.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 256;
// Up to this size a launch does not fill the device, and its blocks should be as many as can be.
constexpr int64_t kSmallBytes = 32 << 20;

// A carrier moves word `i` of a row in two steps, so that a thread's loads all start before its first store.

// Rows that are contiguous and aligned to kBytes, or else strided with runs that are.
template <int kBytes, bool kContiguous, int kWordsPerThread_ = kBytes == kWordBytes ? 4 : 8>
struct Aligned {
  using Value = Word<kBytes>;
  using Loaded = Value;
  static constexpr int kWordsPerThread = kWordsPerThread_;
  // On an H100 streaming accesses take `dispatch` from 88% of copy speed to 92%. Rows of narrower words lose
  // 3 points by them, since neighbours share cache sectors.
  static constexpr bool kStreams = kBytes == kWordBytes;

  int64_t row_bytes;

  int64_t words() const { return row_bytes / kBytes; }

  __device__ static Value* address(Row row, int64_t i) {
    char* address = row.data + (kContiguous ? i * kBytes : row.axes->walk(i * kBytes));
    __builtin_assume(__isGlobal(address));
    return reinterpret_cast<Value*>(address);
  }
  __device__ Loaded fetch(const Move& move, int64_t i) const {
    return kStreams ? __ldcs(address(move.from, i)) : *address(move.from, i);
  }
  __device__ Value value(const Move&, Loaded loaded) const { return loaded; }
  __device__ void put(Row row, int64_t i, Value word) const {
    if constexpr (kStreams)
      __stcs(address(row, i), word);
    else
      *address(row, i) = word;
  }
};

// Contiguous rows at any alignment. Words are those of the destination; each is shifted together from two
// aligned words of the source, and only the ends of a row take narrow accesses.
struct Realigned {
  using Value = uint4;
  struct Loaded {
    uint4 low, high;
  };
  static constexpr int kWordsPerThread = 2;

  int64_t row_bytes;

  int64_t words() const { return ceil_div(row_bytes + kWordBytes - 1, kWordBytes); }

  __device__ static int shift(const Move& move) {
    return unsigned(misalignment(move.from.data) - misalignment(move.to.data)) % kWordBytes;
  }
  // The row's bytes, as seen from the word that starts `at` bytes into it.
  __device__ int begin(int64_t at) const { return -lesser<int64_t>(at, 0); }
  __device__ int end(int64_t at) const { return lesser<int64_t>(row_bytes - at, kWordBytes); }

  __device__ Loaded fetch(const Move& move, int64_t i) const {
    const int64_t low = i * kWordBytes - misalignment(move.to.data) - shift(move), high = low + kWordBytes;
    return {load_part(move.from.data + low, begin(low), end(low)),
            shift(move) == 0 ? uint4{} : load_part(move.from.data + high, begin(high), end(high))};
  }
  __device__ Value value(const Move& move, Loaded loaded) const {
    return shift_bytes(loaded.low, loaded.high, shift(move));
  }
  __device__ void put(Row row, int64_t i, Value word) const {
    const int64_t at = i * kWordBytes - misalignment(row.data);
    store_part(row.data + at, word, begin(at), end(at));
  }
};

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

template <class Transform>
struct Resolved : Move {
  typename Transform::Factor factor;
};

// A block takes several whole rows, or one of the equal pieces of a long one.
struct Tiling {
  int64_t moves, words;
  int rows;
  Divisor pieces, piece_words;

  Tiling(int64_t moves, int64_t words, int capacity) : moves(moves), words(words) {
    constexpr int kLineWords = 8;  // pieces start on cache lines, where rows do
    pieces = greater<int64_t>(ceil_div(words, capacity), 1);
    piece_words = pieces.value() == 1 ? greater<int64_t>(words, 1)
                                      : ceil_div(words, pieces.value() * int64_t(kLineWords)) * kLineWords;
    rows = lesser<int>(capacity / piece_words.value(), kThreads);
  }

  int64_t blocks() const { return ceil_div(moves, rows) * pieces.value(); }
};

template <class Route, class Carrier, class Transform>
__global__ void __launch_bounds__(kThreads)
    move_rows_kernel(const __grid_constant__ Route route, Carrier carrier,
                     const __grid_constant__ Transform transform, Tiling tiling, Faults faults) {
  extern __shared__ uint4 shared_memory[];
  auto* moves = reinterpret_cast<Resolved<Transform>*>(shared_memory);
  const uint32_t tile = tiling.pieces.quotient(blockIdx.x);
  const int64_t first_move = int64_t(tile) * tiling.rows;
  const int64_t first_word = int64_t(blockIdx.x - tile * tiling.pieces.value()) * tiling.piece_words.value();
  const int rows = lesser<int64_t>(tiling.rows, tiling.moves - first_move);
  const int words = lesser<int64_t>(tiling.piece_words.value(), tiling.words - first_word);

  await_stream();
  if (threadIdx.x < rows) {
    const auto factor = transform.factor(first_move + threadIdx.x);
    moves[threadIdx.x] = {route(first_move + threadIdx.x, faults), factor};
  }
  __syncthreads();

  constexpr int kRound = kThreads * Carrier::kWordsPerThread;
  MMOPS_KEEP_LOOP
  for (uint32_t first_item = threadIdx.x; first_item < rows * tiling.piece_words.value();
       first_item += kRound) {
    const auto for_each_word = [&](auto body) {
#pragma unroll
      for (int step = 0; step < Carrier::kWordsPerThread; ++step) {
        const uint32_t item = first_item + step * kThreads;
        const int row = tiling.piece_words.quotient(item), word = item - row * tiling.piece_words.value();
        if (row < rows && word < words) body(step, moves[row], first_word + word);
      }
    };

    typename Carrier::Loaded loaded[Carrier::kWordsPerThread] = {};
    for_each_word([&](int step, const Move& move, int64_t word) {
      if (move.from && move.to) loaded[step] = carrier.fetch(move, word);
    });
    for_each_word([&](int step, const Resolved<Transform>& move, int64_t word) {
      const typename Carrier::Value zero{};
      if (move.to)
        carrier.put(move.to, word,
                    move.from ? Transform::apply(carrier.value(move, loaded[step]), move.factor) : zero);
      if constexpr (Route::kClears)
        if (move.clear) carrier.put(move.clear, word, zero);
    });
  }
}

template <class Route>
struct Mover {
  // A block has no row in flight while it resolves, so the longer that takes, the more it should move: 8, 16
  // or 32 KiB. Otherwise smaller is better, since the last blocks finish alone.
  using Wide = Aligned<16, true, Route::kLookups == 1 ? 2 : 4>;

  const Route& route;
  const Cargo& cargo;
  const Context& context;

  template <class Carrier, class Transform = Unchanged>
  cudaError_t with(const Transform& transform = {}) const {
    const Carrier carrier{cargo.row_bytes};
    const int rounds = Route::kLookups > 2 && route.moves() * cargo.row_bytes > kSmallBytes ? 2 : 1;
    const Tiling tiling(route.moves(), carrier.words(), kThreads * Carrier::kWordsPerThread * rounds);
    return launch(move_rows_kernel<Route, Carrier, Transform>,
                  {tiling.blocks(), kThreads, tiling.rows * sizeof(Resolved<Transform>)}, context.stream,
                  route, carrier, transform, tiling, context.faults);
  }

  // Shorter rows are mostly ends.
  bool worth_realigning(Access access) const {
    return access.contiguous && cargo.row_bytes >= 4 * kWordBytes;
  }

  cudaError_t copy() const {
    const Access access = route.access();
    if (access.contiguous && access.width() == 16) return with<Wide>();
    if (access.contiguous && access.width() == 8) return with<Aligned<8, true>>();
    if (worth_realigning(access)) return with<Realigned>();
    switch (access.width()) {
      case 16: return with<Aligned<16, false>>();
      case 8: return with<Aligned<8, false>>();
      case 4: return with<Aligned<4, false>>();
      case 2: return with<Aligned<2, false>>();
      default: return with<Aligned<1, false>>();
    }
  }

  template <class T>
  cudaError_t scale() const {
    if constexpr (std::is_integral_v<T>) {
      return cudaErrorInvalidValue;  // only derivatives scale
    } else {
      const Scaled<T> scaled{cargo.weights};
      if constexpr (kIsTuned<T>) {
        const Access access = route.access();
        if (access.contiguous && access.width() == 16) return with<Wide>(scaled);
        if (worth_realigning(access)) return with<Realigned>(scaled);
      }
      return with<Aligned<sizeof(T), false>>(scaled);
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
