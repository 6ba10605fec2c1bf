// Paged attention in CUDA: a read of the cache. See Note [Splits].
//
// In the main kernel a warp loads a tile of keys and values straight into registers, and uses them for up to
// 8 heads. The order of channels does not matter to a score, nor to the values until they are stored, so
// each lane loads whole vectors. The scores come out of `mma` as the second product takes them.
//
// Note [Reading before the wait]
// In a step of decoding, the table, the rows' bounds and the weights were written before the step began. So
// its kernels read those, and start to fetch what they name, while the kernel before them still runs.
#include "cuda/decoding/splits.cuh"
#include "cuda/primitives/tensor_cores.cuh"

namespace mmops::cuda {
namespace decoding {
namespace {

constexpr int kWarps = kStretch / kTile, kThreads = kWarps * kWarpSize;
// The heads of a block, the channels of a cache line, and those of a vector.
[[maybe_unused]] constexpr int kHeads = 8, kChunk = 64, kVecSize = 8;

// With 128, the 512 blocks of 64 rows with 8 keys' heads fit on an H100 at once. 168 were 10% slower there.
// On most other architectures, 128 would spill.
constexpr int registers_for(int chunks, int architecture) {
  return chunks > 2 ? 255 : architecture == 90 ? 128 : 168;
}

// What a block works on.
struct Share {
  int row, kv_head, first_head, heads, split;

  __device__ Share(const PagedAttention& job, uint32_t splits) {
    const uint32_t kv_heads = job.kv_heads, group = uint32_t(job.heads) / kv_heads;
    const uint32_t parts = ceil_div(group, kHeads), pairs = gridDim.x / splits, pair = blockIdx.x % pairs;
    const int part = pair % parts;
    split = blockIdx.x / pairs;
    kv_head = pair / parts % kv_heads;
    row = pair / parts / kv_heads;
    first_head = kv_head * group + part * kHeads;
    heads = min<int>(kHeads, group - part * kHeads);
  }
};

// Normalises and turns one head, as `NewToken` says. A warp calls it, and leaves the result in `to`.
template <class T, int kChunks>
__device__ void prepare_head(const PagedAttention& job, const StridedHeads& from, int row, int head,
                             const char* weight, bool turns, T* to) {
  constexpr int kEach = kChunks * kChunk / kWarpSize;
  const NewToken& token = job.token;
  const int lane = threadIdx.x % kWarpSize, width = job.width, turned = turns ? token.turned : 0;
  // Every load is made, from some valid address, so that all are in flight together.
  const T* first = &from.at<T>(row, head, 0);
  const auto read = [&](const char* values, int count, int at, int c) {
    return count > 0 ? reinterpret_cast<const T*>(values) + at + min(c, count - 1) : first;
  };
  T loaded[4][kEach];
#pragma unroll
  for (int i = 0, c = lane; i < kEach; ++i, c += kWarpSize) {
    loaded[0][i] = load<T>(&from.at<T>(row, head, min(c, width - 1)));
    loaded[1][i] = load<T>(read(weight, weight ? width : 0, 0, c));
    loaded[2][i] = load<T>(read(token.cos, turned, row * turned, c));
    loaded[3][i] = load<T>(read(token.sin, turned, row * turned, c));
  }
  const auto &factors = loaded[1], &cos = loaded[2], &sin = loaded[3];
  float x[kEach], squares = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) x[i] = lane + i * kWarpSize < width ? float(loaded[0][i]) : 0;
  if (weight) {
    for (const float value : x) squares += value * value;
    for (int mask = kWarpSize / 2; mask > 0; mask /= 2) squares += __shfl_xor_sync(kFullWarp, squares, mask);
    const float scale = rsqrtf(__fdividef(squares, width) + token.eps);
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (lane + i * kWarpSize < width) x[i] = float(T(x[i] * scale * (float(factors[i]) + token.offset)));
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) to[lane + i * kWarpSize] = T(x[i]);
  if (turned == 0) return;
  __syncwarp();
#pragma unroll
  for (int i = 0, c = lane; i < kEach; ++i, c += kWarpSize) {
    if (c >= turned) continue;
    const int apart = token.is_interleaved ? 1 : turned / 2;
    const bool is_first = token.is_interleaved ? c % 2 == 0 : c < apart;
    x[i] = x[i] * float(cos[i]) + (is_first ? -float(to[c + apart]) : float(to[c - apart])) * float(sin[i]);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kEach; ++i) to[lane + i * kWarpSize] = T(x[i]);
}

// The token of a tile whose value is the t-th that lane 4g + q holds. It also holds the keys of g and g + 8.
[[maybe_unused]] __device__ __forceinline__ int value_token(int t) {
  return t / 2 * 8 + threadIdx.x % 4 * 2 + t % 2;
}

// A warp's keys and values for kTile tokens.
template <class T, int kChunks>
struct TileOfCache {
  uint4 k[2][2 * kChunks], v[4][kChunks];
  unsigned is_seen;  // a bit for each token

  // Calls `f(vectors, their number, token, whether it is a value, first channel, step)` for this lane's part.
  template <class F>
  __device__ void visit(F f) {
    const int g = threadIdx.x % kWarpSize / 4, q = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) f(k[half], 2 * kChunks, half * 8 + g, 0, q * kVecSize, kChunk / 2);
#pragma unroll
    for (int t = 0; t < 4; ++t) f(v[t], kChunks, value_token(t), 1, g * kVecSize, kChunk);
  }

  // `own` is the key of token `lane`, or the value of token `lane - 16`, or null if that is not to be read.
  __device__ void read(const char* own, int width) {
    is_seen = __ballot_sync(kFullWarp, own != nullptr);
    visit([&](uint4* to, int count, int token, int part, int first, int step) {
      const auto* from =
          reinterpret_cast<const T*>(__shfl_sync(kFullWarp, uintptr_t(own), part * kTile + token));
#pragma unroll
      for (int i = 0, c = first; i < count; ++i, c += step)
        to[i] = from && c < width ? load<uint4, /*kStreams=*/true>(from + c) : uint4{};
    });
  }

  // Takes one token from shared memory.
  __device__ void insert(int place, const T* key, const T* value) {
    is_seen |= 1 << place;
    visit([&](uint4* to, int count, int token, int part, int first, int step) {
#pragma unroll
      for (int i = 0, c = first; i < count; ++i, c += step)
        if (token == place) to[i] = *reinterpret_cast<const uint4*>((part ? value : key) + c);
    });
  }
};

// A warp's attention so far. Lane 4g + q has the state of head g, and values of heads 2q and 2q + 1.
template <class T, int kChunks>
struct WarpAttention {
  ExpSum<float> state = ExpSum<float>::none();  // each of the head's four lanes has a part of the sum
  Sums values[kChunks][4] = {};                 // of channels 64 c + 8 g + 2 w, and the next

  __device__ void add(const TileOfCache<T, kChunks>& tile, const T* query, float scale) {
    const auto& k = tile.k;
    const auto& v = tile.v;
    const int q = threadIdx.x % 4;
    Sums scores[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const uint4 x = *reinterpret_cast<const uint4*>(query + i * kChunk / 2 + q * kVecSize);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma<T>(scores[half], {x.x, 0, x.y, 0}, k[half][i].x, k[half][i].y);
        mma<T>(scores[half], {x.z, 0, x.w, 0}, k[half][i].z, k[half][i].w);
      }
    }

    float weights[4], top = state.top;
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      weights[t] = tile.is_seen >> value_token(t) & 1 ? scores[t / 2][t % 2] * scale : -INFINITY;
      top = fmaxf(top, weights[t]);
    }
    for (int mask = 1; mask < 4; mask *= 2) top = fmaxf(top, __shfl_xor_sync(kFullWarp, top, mask));
    const float base = top == -INFINITY ? 0 : top, decay = exp_of(state.top - base);
    state = {top, state.sum * decay};
    for (float& weight : weights) state.sum += weight = exp_of(weight - base);
    const uint2 rounded = Vec<T, 4>::of([&](int t) { return weights[t]; }).bits;
    const float decays[] = {__shfl_sync(kFullWarp, decay, 8 * q), __shfl_sync(kFullWarp, decay, 8 * q + 4)};

#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const auto word = [&](int t) {
          return w == 0 ? v[t][c].x : w == 1 ? v[t][c].y : w == 2 ? v[t][c].z : v[t][c].w;
        };
        constexpr unsigned kLows = 0x5410, kHighs = 0x7632;
#pragma unroll
        for (int i = 0; i < 4; ++i) values[c][w][i] *= decays[i % 2];
        mma<T>(values[c][w],
               {__byte_perm(word(0), word(1), kLows), __byte_perm(word(0), word(1), kHighs),
                __byte_perm(word(2), word(3), kLows), __byte_perm(word(2), word(3), kHighs)},
               rounded.x, rounded.y);
      }
    }
  }

  __device__ void store(ExpSum<float> (&states)[kHeads], float (&sums)[kHeads][kChunks * kChunk], int heads) {
    const int g = threadIdx.x % kWarpSize / 4, q = threadIdx.x % 4;
    for (int mask = 1; mask < 4; mask *= 2) state.sum += __shfl_xor_sync(kFullWarp, state.sum, mask);
    if (q == 0) states[g] = state;
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
#pragma unroll
      for (int i = 0; i < 16; ++i)
        if (const int head = 2 * q + i % 2; head < heads)
          sums[head][c * kChunk + g * kVecSize + i / 2] = values[c][i / 4][i % 4];
  }
};

template <class T, int kChunks>
__global__ void __launch_bounds__(kThreads, resident_blocks(kThreads, registers_for(kChunks, kArchitecture),
                                                            kArchitecture))
    paged_attention_kernel(const __grid_constant__ PagedAttention job, Partials<float> partials,
                           const __grid_constant__ Faults faults) {
#if __CUDA_ARCH__ >= 800
  constexpr int kWidth = kChunks * kChunk;
  // The queries, and then the new key and value. Neighbouring heads lie in other banks.
  __shared__ __align__(kVecBytes) T prepared[kHeads + 2][kWidth + kChunk / 2];
  __shared__ ExpSum<float> states[kWarps][kHeads];
  __shared__ __align__(kVecBytes) float sums[kWarps][kHeads][kWidth];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize, width = job.width;
  const PagedCache& cache = job.cache;
  const Share share(job, partials.splits);
  const bool is_step = job.token.k.data;

  is_step ? pdl_launch() : pdl_wait();
  const Stretches stretches(cache.seen(share.row, faults));
  if (share.split >= max(stretches.count(), 1)) return;
  // A step's new token is not in the cache yet. The block whose turn it is stores it, and reads its own copy.
  const int newest = is_step ? stretches.end - 1 : -1;
  const bool stores = newest >= 0 && (stretches.count() - 1) % partials.splits == share.split;
  // In the loop a page is looked up a tile before its use. Past the row's end, the last one stands in.
  const auto page_of = [&](int token) { return cache.page_of(share.row, min(token, stretches.end - 1)); };
  const auto locate = [&](int64_t page, int token) {
    return cache.locate(lane < kTile ? cache.keys : cache.values, page, token, share.kv_head, faults);
  };
  const auto is_cached = [&](int token) { return token < stretches.end - is_step; };
  int start = stretches.start(share.split) + warp * kTile;
  char* slot = stores && warp == kWarps - 1 ? locate(page_of(newest), newest) : nullptr;
  TileOfCache<T, kChunks> tile;
  const int token = start + lane % kTile;
  tile.read(stretches.begin <= token && is_cached(token) ? locate(page_of(token), token) : nullptr, width);
  if (is_step) pdl_wait();

  for (int item = warp; item < share.heads + 2 * stores; item += kWarps) {
    const NewToken& token = job.token;
    const int part = item - share.heads;  // after the queries, 0 is the key and 1 the value
    const StridedHeads& from = part < 0 ? job.q : part == 0 ? token.k : token.v;
    const char* weight = part < 0 ? token.q_weight : part == 0 ? token.k_weight : nullptr;
    prepare_head<T, kChunks>(job, from, share.row, part < 0 ? share.first_head + item : share.kv_head, weight,
                             /*turns=*/part < 1, prepared[part < 0 ? item : kHeads + part]);
  }
  __syncthreads();
  for (int c = lane % kTile * kVecSize; slot && c < width; c += kTile * kVecSize)
    store(slot + c * sizeof(T), *reinterpret_cast<const uint4*>(&prepared[kHeads + lane / kTile][c]));

  WarpAttention<T, kChunks> attention;
  while (start < stretches.end) {
    const int next = start + partials.splits * kStretch + lane % kTile;
    const int64_t page = page_of(next);
    if (const int place = stretches.end - 1 - start; is_step && place < kTile)
      tile.insert(place, prepared[kHeads], prepared[kHeads + 1]);
    attention.add(tile, prepared[min(lane / 4, share.heads - 1)], job.scale);
    start += partials.splits * kStretch;
    if (start < stretches.end) tile.read(is_cached(next) ? locate(page, next) : nullptr, width);
  }
  attention.store(states[warp], sums[warp], share.heads);
  __syncthreads();

  for (int i = threadIdx.x; i < share.heads * kWidth; i += kThreads) {
    const int h = i / kWidth, c = i % kWidth;
    if (c >= width) continue;
    Attended<float> sum{states[0][h], sums[0][h][c]};
#pragma unroll
    for (int w = 1; w < kWarps; ++w) sum = sum + Attended<float>{states[w][h], sums[w][h][c]};
    if (partials.splits == 1) {
      job.out.at<T>(share.row, share.first_head + h, c) = T(sum.normalised());
      continue;
    }
    const int64_t index = partials.index(job, share.row, share.first_head + h, share.split);
    partials.values[index * width + c] = sum.value;
    if (c == 0) partials.states[index] = sum.state;
  }
#endif
}

// For any dtype, width and strides. A block takes one head: a thread to a token, and then to a channel.
template <class T, class Real = Accumulator<T>>
__global__ void __launch_bounds__(kStretch, kNoSpills)
    any_attention_kernel(const __grid_constant__ PagedAttention job, Partials<Real> partials, Faults faults) {
  __shared__ Real scores[kStretch], weights[kStretch];
  __shared__ const char* values[kStretch];
  const PagedCache& cache = job.cache;
  const int64_t split = blockIdx.x % partials.splits, pair = blockIdx.x / partials.splits;
  const int64_t row = pair / job.heads, head = pair % job.heads, kv_head = head / job.group();
  const auto channel = [](const char* first, const Pages& part, int64_t c) {
    return Real(*reinterpret_cast<const T*>(first + c * part.channel_stride));
  };

  pdl_wait();
  const Stretches stretches(cache.seen(row, faults));
  Real* sums = partials.values + blockIdx.x * job.width;
  ExpSum<Real> state = ExpSum<Real>::none();
  for (int stretch = split; stretch < stretches.count(); stretch += partials.splits) {
    const int token = stretches.start(stretch) + threadIdx.x;
    const int64_t page = stretches.has(token) ? cache.page_of(row, token) : 0;
    const char* key = stretches.has(token) ? cache.locate(cache.keys, page, token, kv_head, faults) : nullptr;
    Real score = 0;
    for (int64_t c = 0; key && c < job.width; ++c)
      score += Real(job.q.at<T>(row, head, c)) * channel(key, cache.keys, c);
    scores[threadIdx.x] = score = key ? score * Real(job.scale) : -INFINITY;
    __syncthreads();
    Real top = state.top;
    for (const Real other : scores) top = max(top, other);
    const Real base = top == -INFINITY ? 0 : top, decay = exp(state.top - base);
    weights[threadIdx.x] = exp(score - base);
    values[threadIdx.x] = key ? cache.locate(cache.values, page, token, kv_head, faults) : nullptr;
    __syncthreads();
    state = {top, state.sum * decay};
    for (const Real weight : weights) state.sum += weight;
    for (int64_t c = threadIdx.x; c < job.width; c += kStretch) {
      Real sum = stretch == split ? 0 : sums[c] * decay;
#pragma unroll 8
      for (int t = 0; t < kStretch; ++t)
        if (values[t]) sum += weights[t] * channel(values[t], cache.values, c);
      sums[c] = sum;
    }
  }
  if (threadIdx.x == 0) partials.states[blockIdx.x] = state;
}

// Launches `attend(partials)` with as many splits as fill the device once, and then merges them if need be.
template <class T, class Attend>
void run_in_splits(const PagedAttention& job, int64_t blocks_per_split, int blocks_per_sm, bool always_merges,
                   const Context& context, Attend attend) {
  using Real = Accumulator<T>;
  const int64_t most = max<int64_t>(ceil_div(job.cache.capacity, kStretch), 1);
  const int splits = min(max<int64_t>(blocks_per_sm * context.device.sm_count / blocks_per_split, 1), most);
  const int64_t count = splits > 1 || always_merges ? job.rows * job.heads * splits : 0;
  const auto scratch = context.scratch(count * (sizeof(ExpSum<Real>) + job.width * sizeof(Real)));
  auto* states = static_cast<ExpSum<Real>*>(scratch.get());
  const Partials<Real> partials{states, reinterpret_cast<Real*>(states + count), splits};
  attend(partials);
  if (count > 0)
    launch(merge_splits_kernel<T>, {job.rows * job.heads * ceil_div(job.width, kWarpSize), kMergeThreads},
           context, job, partials, context.faults);
}

template <class T, int kChunks>
void run_on_tensor_cores(const PagedAttention& job, const Context& context) {
  const int64_t blocks = job.rows * job.kv_heads * ceil_div(job.group(), kHeads);
  const int architecture = context.device.architecture;
  const int per_sm = resident_blocks(kThreads, registers_for(kChunks, architecture), architecture);
  run_in_splits<T>(job, blocks, per_sm, /*always_merges=*/false, context, [&](auto partials) {
    launch(paged_attention_kernel<T, kChunks>, {blocks * partials.splits, kThreads}, context, job, partials,
           context.faults);
  });
}

}  // namespace
}  // namespace decoding

void run(const PagedAttention& job, const Context& context) {
  using namespace decoding;
  if (job.runs_on_tensor_cores(&context.device))
    return visit_half(job.dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      if (job.width <= kChunk) return run_on_tensor_cores<T, 1>(job, context);
      if (job.width <= 2 * kChunk) return run_on_tensor_cores<T, 2>(job, context);
      run_on_tensor_cores<T, 4>(job, context);
    });
  visit_float(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    constexpr int kBlocksPerSm = 16;
    run_in_splits<T>(job, job.rows * job.heads, kBlocksPerSm, /*always_merges=*/true, context,
                     [&](auto partials) {
                       launch(any_attention_kernel<T>, {job.rows * job.heads * partials.splits, kStretch},
                              context, job, partials, context.faults);
                     });
  });
}

}  // namespace mmops::cuda
