// A strided copy with short rows, through shared memory: one block for each tile. See Note [Tiles].
#pragma once

#include <cuda_pipeline_primitives.h>

#include "common/tile_plan.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/unaligned.cuh"

namespace mmops::cuda::strided_tiles {

constexpr int kThreads = 256;

// The tiles that one SM works on at a time. On an H100, 57 float32 transposes average 93.9% of copy speed
// with this much, and 92.9% with all that fit.
constexpr int kResidentBytes = 64 << 10;

struct alignas(16) Run {
  char* address;
  int bytes;
  uint16_t staged;  // an address in shared memory
  union {
    uint16_t at_tensor_end;   // of a source run. If so, the words around it may not be there to read.
    uint16_t first_position;  // of a target run
  };
};

static_assert(sizeof(Run) == 16, "as TilePlan::footprint counts it");

// In one access. Left alone, the compiler reads each field where it is first used.
__device__ __forceinline__ Run read(const Run* run) {
  const uint4 word = *reinterpret_cast<const uint4*>(run);
  return {reinterpret_cast<char*>(uint64_t(word.y) << 32 | word.x),
          int(word.z),
          uint16_t(word.w),
          {uint16_t(word.w >> 16)}};
}

struct Params {
  TilePlan plan;
  Divisor source_words;  // per run
  Divisor target_words;  // per run: an even number, so that two lanes of one warp write each sector
  int slots;             // for words of a target run, in one pass of the block

  explicit Params(const TilePlan& plan)
      : plan(plan),
        source_words(plan.source_words),
        target_words(ceil_div(plan.seam.piece_bytes, kSectorBytes) * (kSectorBytes / kWordBytes)),
        slots(kThreads / kGatherRuns) {
    // With a multiple of the words in a run, a thread stays at one position from pass to pass.
    if (slots > int(target_words.value())) slots -= slots % target_words.value();
  }
};

// One block's work, in the order of the methods.
template <int kElementBytes>
class TileCopy {
  using Element = Word<kElementBytes>;
  static constexpr int kPerWord = kWordBytes / kElementBytes;

 public:
  __device__ TileCopy(const Params& params, char* shared)
      : params_(params),
        plan_(params.plan),
        tile_(plan_.tile(blockIdx.x)),
        buffer_(__cvta_generic_to_shared(shared)),
        source_runs_(reinterpret_cast<Run*>(shared + plan_.staged_bytes)),
        target_runs_(source_runs_ + plan_.source.count),
        positions_(reinterpret_cast<uint16_t*>(target_runs_ + plan_.target.count)) {}

  template <class Sources>
  __device__ void find_source_runs(const Sources& sources) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < plan_.source.count; i += kThreads) {
      const Offset at = plan_.source.starts[i];
      const int64_t offset = tile_.origin.source + at.source;
      const int bytes = plan_.source.bytes_in(tile_, at);
      source_runs_[i] = {sources[tile_.origin.tensor + at.tensor] + offset,
                         bytes,
                         uint16_t(buffer_ + at.staged + lead(sources, at)),
                         {offset < kWordBytes || offset + bytes + kWordBytes > plan_.source_span}};
    }
  }

  // Starts to copy every aligned word that holds a byte of a source run.
  __device__ void start_loads() const {
    const int words = params_.source_words.value();
#pragma unroll 1
    for (int i = threadIdx.x; i < plan_.source.count * words; i += kThreads) {
      const int index = params_.source_words.quotient(i);
      const Run run = read(source_runs_ + index);
      const int byte = (i - index * words) * kWordBytes - misalignment(run.address);
      if (greater(byte, 0) >= run.bytes) continue;
      uint4* word = staged<uint4>(run.staged + byte);
      if (run.at_tensor_end && (byte < 0 || byte + kWordBytes > run.bytes)) {
        *word = load_bytewise(run.address + byte, Part::between(-byte, run.bytes - byte));
      } else {
        __pipeline_memcpy_async(word, run.address + byte, kWordBytes);
      }
    }
    __pipeline_commit();
  }

  // Returns whether this thread saw a run that `store_words` cannot write in full.
  template <class Sources, class Targets>
  __device__ bool find_target_runs(const Sources& sources, const Targets& targets) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < plan_.position_count; i += kThreads) {
      const Offset at = plan_.positions[i];
      positions_[i] = at.staged + (plan_.positions_have_leads ? lead(sources, at) : 0);
    }
    bool ragged = false;
#pragma unroll 1
    for (int i = kThreads - 1 - threadIdx.x; i < plan_.target.count; i += kThreads) {
      const Offset at = plan_.target.starts[i];
      char* address = targets[tile_.origin.tensor + at.tensor] + tile_.origin.target + at.target;
      const auto [begin, end] = plan_.written(tile_, at, address);
      const Run run{address + begin,
                    greater(end - begin, 0),
                    uint16_t(buffer_ + at.staged + (plan_.positions_have_leads ? 0 : lead(sources, at))),
                    {uint16_t(uint32_t(begin) / kElementBytes)}};
      target_runs_[i] = run;
      ragged |= head_bytes(run) != 0 || run.bytes % kWordBytes != 0;
    }
    return ragged;
  }

  // Gathers and writes the aligned words of each target run, from its first whole sector on.
  __device__ void store_words() const {
    const int lane = threadIdx.x % kWarpSize, words = params_.target_words.value();
    int slot = threadIdx.x / kWarpSize * kGatherWords + lane % kGatherWords;
    if (slot >= params_.slots) return;

    int positions[kPerWord], positions_at = -1;
#pragma unroll 1
    for (;; slot += params_.slots) {
      const int group = params_.target_words.quotient(slot);
      const int index = group * kGatherRuns + lane / kGatherWords;
      if (index >= plan_.target.count) return;
      const Run run = read(target_runs_ + index);
      const int byte = head_bytes(run) + (slot - group * words) * kWordBytes;
      if (byte + kWordBytes > run.bytes) continue;
      if (const int first = position_of(run, byte); first != positions_at) {
        positions_at = first;
#pragma unroll
        for (int i = 0; i < kPerWord; ++i) positions[i] = positions_[first + i];
      }
      gather<kWordBytes>(run, byte, positions);
    }
  }

  // Writes what lies before each target run's first whole sector and after its last whole word.
  __device__ void store_ends() const {
#pragma unroll 1
    for (int i = kThreads - 1 - threadIdx.x; i < plan_.target.count; i += kThreads)
      store_ends_from<kElementBytes>(read(target_runs_ + i), 0);
  }

 private:
  // Writes kBytes of `run` in one access, given the positions of their elements.
  template <int kBytes, class Position>
  __device__ void gather(const Run& run, int byte, const Position* positions) const {
    Element elements[kBytes / kElementBytes];
#pragma unroll
    for (int i = 0; i < kBytes / kElementBytes; ++i)
      elements[i] = *staged<Element>(run.staged + positions[i]);
    Word<kBytes> word;
    memcpy(&word, elements, kBytes);
    store(run.address + byte, word);
  }

  // Climbs to the first whole sector in accesses of doubling width, skips the words, and climbs down again.
  // Returns where it stopped.
  template <int kBytes>
  __device__ int store_ends_from(const Run& run, int byte) const {
    if constexpr (kBytes == kSectorBytes) {
      return byte + ((run.bytes - byte) & -kWordBytes);
    } else {
      const auto step = [&] {
        if (byte + kBytes > run.bytes) return;
        gather<kBytes>(run, byte, positions_ + position_of(run, byte));
        byte += kBytes;
      };
      if (uintptr_t(run.address + byte) & kBytes) step();
      byte = store_ends_from<2 * kBytes>(run, byte);
      if constexpr (kBytes < kWordBytes) step();
      return byte;
    }
  }

  // What keeps the staged copy of a source tensor as misaligned as the tensor itself.
  template <class Sources>
  __device__ int lead(const Sources& sources, const Offset& at) const {
    return misalignment(sources[tile_.origin.tensor + at.tensor] + tile_.origin.source);
  }

  __device__ static int head_bytes(const Run& run) { return -uintptr_t(run.address) % kSectorBytes; }
  __device__ static int position_of(const Run& run, uint32_t byte) {
    return run.first_position + byte / kElementBytes;
  }

  template <class T>
  __device__ T* staged(uint32_t address) const {
    return static_cast<T*>(__cvta_shared_to_generic(swizzle(address, plan_.swizzle_shift)));
  }

  const Params& params_;
  const TilePlan& plan_;
  const Tile tile_;
  const uint32_t buffer_;
  Run* const source_runs_;
  Run* const target_runs_;
  uint16_t* const positions_;
};

template <int kElementBytes, class Sources, class Targets>
__global__ void __launch_bounds__(kThreads)
    kernel(const __grid_constant__ Params params, const __grid_constant__ Sources sources,
           const __grid_constant__ Targets targets) {
  await_stream();
  extern __shared__ __align__(kSwizzleBytes) char shared[];
  const TileCopy<kElementBytes> copy(params, shared);
  copy.find_source_runs(sources);
  __syncthreads();
  copy.start_loads();
  const bool saw_ragged = copy.find_target_runs(sources, targets);
  __pipeline_wait_prior(0);
  const bool ragged = __syncthreads_or(saw_ragged);
  if (ragged) copy.store_ends();
  copy.store_words();
}

// The shared memory for a block to ask for, so that an SM holds about kResidentBytes of tiles. Single bytes
// take the most instructions, and need every warp they can get.
inline size_t shared_bytes(const TilePlan& plan) {
  constexpr int kMostBytes = 48 << 10;  // that a block can have without opting in
  if (plan.element_bytes == 1) return plan.footprint();
  int device = 0, per_sm = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  const int blocks = ceil_div(kResidentBytes, plan.staged_bytes);
  return greater<int>(plan.footprint(), lesser(per_sm / (blocks + 1), kMostBytes));
}

template <class Sources, class Targets>
cudaError_t run(const TilePlan& plan, const Sources& sources, const Targets& targets, cudaStream_t stream) {
  const Params params(plan);
  const Grid grid{plan.tiles.count(), kThreads, shared_bytes(plan)};
  return with_width(plan.element_bytes, [&](auto width) {
    return launch(kernel<width, Sources, Targets>, grid, stream, params, sources, targets);
  });
}

}  // namespace mmops::cuda::strided_tiles
