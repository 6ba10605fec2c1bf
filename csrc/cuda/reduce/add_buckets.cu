// See Note [Buckets].
#include "common/reduce/chunks.h"
#include "common/reduce/segments.h"
#include "cuda/reduce/deal_buckets.cuh"

namespace mmops::cuda {
namespace {

using deal_buckets::Deal, deal_buckets::Entry;

constexpr int kThreads = 512, kCells = AddBuckets::kCells, kLoadsInFlight = 8;

// A piece has at most two chunks and a run of entries, and their sum must fit in 63 bits.
constexpr int kChunkBits = 15, kTermBits = 62 - (kChunkBits + 2);
static_assert(deal_buckets::kTileEntries <= 1 << kChunkBits);

// The sum of no terms. It changes no number to which it is added.
constexpr float kNothing = -0.f;

__device__ bool is_nothing(float sum) { return __float_as_uint(sum) == __float_as_uint(kNothing); }

// The sums of a bucket's cells. Shared memory has no atomic add of 64 bits, so each is in two halves.
class Sums {
 public:
  __device__ void clear(int cell) { tops_[cell] = lows_[cell] = highs_[cell] = 0; }

  // For every term, before any is added. The lowest bit marks a cell that has a term.
  __device__ void admit(int cell, float term) { atomicMax(&tops_[cell], __float_as_uint(fabsf(term)) | 1); }

  __device__ void add(int cell, float term) {
    if (exponent(cell) == kNotFinite)
      return void(atomicOr(&lows_[cell], isfinite(term) ? 0 : !(term < 0) * kUp | !(term > 0) * kDown));
    const uint64_t fixed = __float2ll_rn(scalbnf(term, scale(cell)));
    const uint32_t low = fixed, carry = atomicAdd(&lows_[cell], low) + low < low;
    atomicAdd(&highs_[cell], uint32_t(fixed >> 32) + carry);
  }

  __device__ float operator[](int cell) const {
    if (tops_[cell] == 0) return kNothing;
    const uint32_t low = lows_[cell];
    if (exponent(cell) == kNotFinite) return low == kUp ? INFINITY : low == kDown ? -INFINITY : NAN;
    return scalbnf(int64_t(uint64_t(highs_[cell]) << 32 | low), -scale(cell));
  }

 private:
  static constexpr int kNotFinite = 255;
  static constexpr uint32_t kUp = 1, kDown = 2;  // which infinities a cell has met. NaN counts as both.

  __device__ int exponent(int cell) const { return tops_[cell] >> 23; }
  __device__ int scale(int cell) const { return kTermBits - (exponent(cell) - 126); }

  uint32_t tops_[kCells], lows_[kCells], highs_[kCells];
};
static_assert(sizeof(Sums) == AddBuckets::kSharedBytes);

struct Params {
  Rows x;
  Deal deal;
  Offsets buckets;
  Chunks chunks;
  float* partials;  // kCells for each chunk
  Faults faults;

  template <class T>
  __device__ T* cell(int64_t bucket, int place) const {
    return reinterpret_cast<T*>(x[bucket * kCells + place].data);
  }
};

// Calls `f(place in the bucket, term)` for this thread's share of `span`. Going backward, it starts with what
// is still cached.
template <bool kGoesBackward, class F>
__device__ void for_each_term(const Entry* entries, Span span, F f) {
  const int count = span.size();
  MMOPS_KEEP_LOOP
  for (int first = threadIdx.x; first < count; first += kLoadsInFlight * kThreads) {
    uint2 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (const int rank = first + i * kThreads; rank < count)
        loaded[i] = load<uint2, /*kStreams=*/kGoesBackward>(entries + span.begin +
                                                            (kGoesBackward ? count - 1 - rank : rank));
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (first + i * kThreads < count) f(loaded[i].x % kCells, __uint_as_float(loaded[i].y));
  }
}

// A block to each chunk, and then to each bucket.
template <class T>
__global__ void __launch_bounds__(kThreads, kArchitecture == 90 ? 2 : kNoSpills)
    add_kernel(const __grid_constant__ Params params) {
  extern __shared__ uint4 shared_memory[];
  Sums& sums = *reinterpret_cast<Sums*>(shared_memory);
  const auto& [x, deal, buckets, chunks, partials, faults] = params;
  const bool is_chunk = blockIdx.x < chunks.count;
  const auto for_each_cell = [](auto f) {
#pragma unroll
    for (int i = 0; i < kCells / kThreads; ++i) f(i, i * kThreads + threadIdx.x);
  };

  pdl_wait();
  const Chunks::Piece piece = is_chunk ? chunks.piece(buckets, blockIdx.x, faults)
                                       : chunks.whole(buckets, blockIdx.x - chunks.count, faults);
  if (piece.span.size() == 0) return;
  // Which entries come first in a run differs from call to call, so a piece must take whole runs.
  const Span span = is_chunk ? Span{deal.run_from(piece.owner, piece.span.begin),
                                    deal.run_from(piece.owner, piece.span.end)}
                             : piece.span;
  for_each_cell([&](int, int cell) { sums.clear(cell); });
  __syncthreads();
  for_each_term<false>(deal.entries, span, [&](int cell, float term) { sums.admit(cell, term); });
  __syncthreads();
  for_each_term<true>(deal.entries, span, [&](int cell, float term) { sums.add(cell, term); });
  __syncthreads();

  if (is_chunk) {
    float* partial = partials + int64_t(blockIdx.x) * kCells;
    return for_each_cell([&](int, int cell) { partial[cell] = sums[cell]; });
  }
  float totals[kCells / kThreads];
  for_each_cell([&](int i, int cell) {
    totals[i] = sums[cell];
    if (!is_nothing(totals[i])) totals[i] += float(*params.cell<T>(piece.owner, cell));
  });
  for_each_cell([&](int i, int cell) {
    if (!is_nothing(totals[i])) *params.cell<T>(piece.owner, cell) = T(totals[i]);
  });
}

// A thread to four cells of each bucket, which adds up their partial sums if it is long.
constexpr int kMergeThreads = 512, kMergeBlocks = kCells / 4 / kMergeThreads;

template <class T>
__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const __grid_constant__ Params params) {
  const int bucket = blockIdx.x / kMergeBlocks,
            first = (blockIdx.x % kMergeBlocks * kMergeThreads + threadIdx.x) * 4;
  pdl_wait();
  const Span span = params.buckets.segment(bucket, params.faults).span;
  if (span.size() <= params.chunks.length) return;
  float totals[4] = {kNothing, kNothing, kNothing, kNothing};
#pragma unroll 8
  for (auto [chunk, end] = params.chunks.of_segment(span); chunk < end; ++chunk) {
    const Vec<float, 4> partial{load<uint4>(params.partials + chunk * kCells + first)};
    for (int i = 0; i < 4; ++i) totals[i] += partial[i];
  }
  for (int i = 0; i < 4; ++i)
    if (T* cell = params.cell<T>(bucket, first + i); !is_nothing(totals[i]))
      *cell = T(float(*cell) + totals[i]);
}

}  // namespace

void run(const AddBuckets& job, const Context& context) {
  const deal_buckets::Dealt deal(job, context);
  const int64_t count = deal.buckets;
  const Indices offsets{
      reinterpret_cast<char*>(deal.offsets), count + 1, false, {1, {sizeof(int32_t)}, {count + 1}}};
  const Offsets buckets{{}, count, job.locator.entries, offsets};
  const Chunks chunks = Chunks::of(buckets, 1 << kChunkBits);
  const auto partials = context.scratch(chunks.count * kCells * sizeof(float));
  const Params params{job.x, deal, buckets, chunks, static_cast<float*>(partials.get()), context.faults};
  visit_float(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    if constexpr (kIsModelFloat<T>) {
      allow_shared_bytes(add_kernel<T>, sizeof(Sums), context);
      launch(add_kernel<T>, {chunks.count + count, kThreads, sizeof(Sums)}, context, params);
      launch(merge_kernel<T>, {chunks.count > 0 ? count * kMergeBlocks : 0, kMergeThreads}, context, params);
    }
  });
}

}  // namespace mmops::cuda
