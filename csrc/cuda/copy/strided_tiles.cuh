// A strided copy with short rows, through shared memory: one block for each tile. See Note [Tiles].
#pragma once

#include <cuda_pipeline_primitives.h>

#include "common/copy/tile_plan.h"
#include "cuda/copy/policy.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/unaligned.cuh"

namespace mmops::cuda::strided_tiles {

constexpr int kThreads = 256;

struct alignas(16) Run {
  char* address;
  int bytes;
  uint16_t staged;  // an address in shared memory
  union {
    uint16_t at_tensor_end;   // of a source run. If so, the vectors around it may not be there to read.
    uint16_t first_position;  // of a target run
  };
};

static_assert(sizeof(Run) == 16, "as TilePlan::footprint counts it");

// In one access. Left alone, the compiler reads each field where it is first used.
__device__ __forceinline__ Run read(const Run* run) {
  const uint4 vec = *reinterpret_cast<const uint4*>(run);
  return {reinterpret_cast<char*>(uint64_t(vec.y) << 32 | vec.x),
          int(vec.z),
          uint16_t(vec.w),
          {uint16_t(vec.w >> 16)}};
}

struct Params {
  TilePlan plan;
  FastDivmod source_vecs;  // per run
  FastDivmod target_vecs;  // per run: an even number, so that two lanes of one warp write each sector
  int slots;               // for vectors of a target run, in one pass of the block

  explicit Params(const TilePlan& plan)
      : plan(plan),
        source_vecs(plan.source_vecs),
        target_vecs(ceil_div(plan.split.piece_bytes, kSectorBytes) * (kSectorBytes / kVecBytes)),
        slots(kThreads / kGatherRuns) {
    // With a multiple of the vectors in a run, a thread stays at one position from pass to pass.
    if (slots > int(target_vecs.divisor())) slots -= slots % target_vecs.divisor();
  }
};

// One block's work, in the order of the methods.
template <int kElementBytes>
class TileCopy {
  using Element = RawVec<kElementBytes>;
  static constexpr int kPerVec = kVecBytes / kElementBytes;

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
                         {offset < kVecBytes || offset + bytes + kVecBytes > plan_.source_span}};
    }
  }

  // Starts to copy every aligned vector that holds a byte of a source run.
  __device__ void start_loads() const {
    const int vecs = params_.source_vecs.divisor();
#pragma unroll 1
    for (int i = threadIdx.x; i < plan_.source.count * vecs; i += kThreads) {
      const int index = params_.source_vecs.div(i);
      const Run run = read(source_runs_ + index);
      const int byte = (i - index * vecs) * kVecBytes - misalignment(run.address);
      if (max(byte, 0) >= run.bytes) continue;
      uint4* vec = staged<uint4>(run.staged + byte);
      if (run.at_tensor_end && (byte < 0 || byte + kVecBytes > run.bytes)) {
        *vec = load_bytewise(run.address + byte, Part::between(-byte, run.bytes - byte));
      } else {
        __pipeline_memcpy_async(vec, run.address + byte, kVecBytes);
      }
    }
    __pipeline_commit();
  }

  // Returns whether this thread saw a run that `store_vecs` cannot write in full.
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
                    max(end - begin, 0),
                    uint16_t(buffer_ + at.staged + (plan_.positions_have_leads ? 0 : lead(sources, at))),
                    {uint16_t(uint32_t(begin) / kElementBytes)}};
      target_runs_[i] = run;
      ragged |= head_bytes(run) != 0 || run.bytes % kVecBytes != 0;
    }
    return ragged;
  }

  // Gathers and writes the aligned vectors of each target run, from its first whole sector on.
  __device__ void store_vecs() const {
    const int lane = threadIdx.x % kWarpSize, vecs = params_.target_vecs.divisor();
    int slot = threadIdx.x / kWarpSize * kGatherVecs + lane % kGatherVecs;
    if (slot >= params_.slots) return;

    int positions[kPerVec], positions_at = -1;
#pragma unroll 1
    for (;; slot += params_.slots) {
      const int group = params_.target_vecs.div(slot);
      const int index = group * kGatherRuns + lane / kGatherVecs;
      if (index >= plan_.target.count) return;
      const Run run = read(target_runs_ + index);
      const int byte = head_bytes(run) + (slot - group * vecs) * kVecBytes;
      if (byte + kVecBytes > run.bytes) continue;
      if (const int first = position_of(run, byte); first != positions_at) {
        positions_at = first;
#pragma unroll
        for (int i = 0; i < kPerVec; ++i) positions[i] = positions_[first + i];
      }
      gather<kVecBytes>(run, byte, positions);
    }
  }

  // Writes what lies before each target run's first whole sector and after its last whole vector.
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
    RawVec<kBytes> vec;
    memcpy(&vec, elements, kBytes);
    store(run.address + byte, vec);
  }

  // Stores a run's head in accesses of doubling width, up to its first whole sector. It then skips the whole
  // vectors, and stores the tail in accesses of halving width. Returns the byte at which it stopped.
  template <int kBytes>
  __device__ int store_ends_from(const Run& run, int byte) const {
    if constexpr (kBytes == kSectorBytes) {
      return byte + ((run.bytes - byte) & -kVecBytes);
    } else {
      const auto step = [&] {
        if (byte + kBytes > run.bytes) return;
        gather<kBytes>(run, byte, positions_ + position_of(run, byte));
        byte += kBytes;
      };
      if (uintptr_t(run.address + byte) & kBytes) step();
      byte = store_ends_from<2 * kBytes>(run, byte);
      if constexpr (kBytes < kVecBytes) step();
      return byte;
    }
  }

  // A source tensor's *lead*: its misalignment at the tile's origin, which its staged copy must share.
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
  pdl_wait();
  extern __shared__ __align__(kSwizzleBytes) char shared[];
  const TileCopy<kElementBytes> copy(params, shared);
  copy.find_source_runs(sources);
  __syncthreads();
  copy.start_loads();
  const bool saw_ragged = copy.find_target_runs(sources, targets);
  __pipeline_wait_prior(0);
  const bool ragged = __syncthreads_or(saw_ragged);
  if (ragged) copy.store_ends();
  copy.store_vecs();
}

// The shared memory for a block to ask for, so that an SM holds about `resident_bytes` of tiles. Single bytes
// take the most instructions, and need every warp they can get.
inline size_t shared_bytes(const TilePlan& plan, const Policy& policy) {
  constexpr int kMaxBytes = 48 << 10;  // that a block can have without opting in
  if (plan.element_bytes == 1) return plan.footprint();
  const int blocks = ceil_div(policy.resident_bytes, plan.staged_bytes);
  return max<int>(plan.footprint(), min(policy.shared_bytes_per_sm / (blocks + 1), kMaxBytes));
}

template <class Sources, class Targets>
void run(const TilePlan& plan, const Sources& sources, const Targets& targets, const Context& context) {
  const Params params(plan);
  const LaunchShape grid{plan.tiles.count(), kThreads, shared_bytes(plan, policy_for(context.device))};
  with_width(plan.element_bytes, [&](auto width) {
    launch(kernel<width, Sources, Targets>, grid, context, params, sources, targets);
  });
}

}  // namespace mmops::cuda::strided_tiles
