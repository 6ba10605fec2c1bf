// The grouped product for any GPU from sm_80 on. A block takes a tile of 128 x 128, and each of its four
// warps 32 rows of that. See Note [Grouped products] and Note [Panels].
#include "cuda/experts/copier.cuh"
#include "cuda/experts/epilogues.cuh"

namespace mmops::cuda::experts {
namespace {

constexpr int kThreads = 128, kPanels = 2, kStages = 3;  // 96 KB, which sm_86 just has
constexpr int kOperandBytes = kPanels * kPanelBytes, kStageBytes = 2 * kOperandBytes;

template <class Epilogue>
constexpr __host__ __device__ TileShape shape_for() {
  return {kPanels * kPanelSide, kPanels * kPanelSide / Epilogue::kParts};
}

// 16 x 16 elements, from `start` along m or n and from `k`, as `mma` takes its `a`.
template <bool kIsKMajor>
__device__ uint4 load_fragment(uint32_t panels, int start, int k) {
  const int lane = threadIdx.x % kWarpSize, own = start % kPanelSide + lane / 8 % 2 * 8,
            own_k = k + lane / 16 * 8;
  const int offset =
      kIsKMajor ? swizzled(own + lane % 8, own_k / kVecSize) : swizzled(own_k + lane % 8, own / kVecSize);
  return load_matrices<!kIsKMajor>(panels + start / kPanelSide * kPanelBytes + offset);
}

template <class T, class Epilogue, bool kIsAKMajor, bool kIsBKMajor>
__global__ void __launch_bounds__(kThreads, kNoSpills)
    portable_gemm_kernel(const __grid_constant__ GroupedGemm<Epilogue> job, Faults faults) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(kLineBytes) char stages[];
  const int warp = threadIdx.x / kWarpSize;
  const auto stage = [&](int step) { return shared_address(stages) + step % kStages * kStageBytes; };

  pdl_wait_then_launch();
  check_plan(job.groups, int64_t(blockIdx.x) * kThreads + threadIdx.x, int64_t(gridDim.x) * kThreads, faults);
  Tile tile;
  if (!Schedule<!kIsAKMajor>(shape_for<Epilogue>()).find(job, blockIdx.x, tile)) return;
  const int first_k = tile.first_k(!kIsAKMajor);
  const Window rows{tile.m.begin, kPanelSide, tile.m.end};
  const Window columns{tile.n, Epilogue::kParts == 2 ? job.n : kPanelSide, Epilogue::kParts * job.n};
  PanelCopier<kIsAKMajor, kPanels> a(job.a, job.groups, tile, first_k, rows);
  PanelCopier<kIsBKMajor, kPanels> b(job.b, job.groups, tile, first_k, columns);

  Sums sums[2][kPanels * kRowVecs] = {};
  const int steps = tile.steps(), row = tile.m.begin + 32 * warp;
  MMOPS_KEEP_LOOP
  for (int step = 1 - kStages; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (const int ahead = step + kStages - 1; ahead < steps) {
      a.copy_stage(stage(ahead));
      b.copy_stage(stage(ahead) + kOperandBytes);
    }
    commit_copies();
    if (step < 0 || row >= tile.m.end) continue;
#pragma unroll
    for (int k = 0; k < kPanelSide; k += 16) {
      const uint4 left[] = {load_fragment<kIsAKMajor>(stage(step), 32 * warp, k),
                            load_fragment<kIsAKMajor>(stage(step), 32 * warp + 16, k)};
#pragma unroll
      for (int v = 0; v < kPanels * kRowVecs; v += 2) {
        const uint4 right = load_fragment<kIsBKMajor>(stage(step) + kOperandBytes, v * kVecSize, k);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          mma<T>(sums[half][v], left[half], right.x, right.z);
          mma<T>(sums[half][v + 1], left[half], right.y, right.w);
        }
      }
    }
  }

  __syncthreads();
  Drain<T, Epilogue, kPanels, 2> drain(job, stages + warp * kStagingBytes);
  MMOPS_KEEP_LOOP
  for (int half = 0; half < 2; ++half) {
    half == 0 ? drain.fill(sums[0], tile, row) : drain.fill(sums[1], tile, row + kWarpRows);
    drain.flush();
  }
#endif
}

}  // namespace

template <class Epilogue>
void run_portable(const GroupedGemm<Epilogue>& job, const Context& context) {
  visit_layout(job, [&](auto type, auto is_a_k_major, auto is_b_k_major) {
    const auto kernel =
        portable_gemm_kernel<typename decltype(type)::type, Epilogue, is_a_k_major, is_b_k_major>;
    allow_shared_bytes(kernel, kStages * kStageBytes, context);
    launch(kernel, {most_tiles(job, shape_for<Epilogue>()), kThreads, kStages * kStageBytes}, context, job,
           context.faults);
  });
}

template void run_portable(const GroupedGemm<StoreProduct>&, const Context&);
template void run_portable(const GroupedGemm<GateProduct>&, const Context&);
template void run_portable(const GroupedGemm<GateProductBackward>&, const Context&);

}  // namespace mmops::cuda::experts
