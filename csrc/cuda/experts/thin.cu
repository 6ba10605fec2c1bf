// The grouped product for a few rows in each group, as in decoding: a read of the chosen weights.
//
// The operands change places. A block takes 16 rows of a group's matrix, as the `a` of `mma`, and up to 8
// packed rows as its `b`. Its warps share k, and load straight into registers: the order of k does not matter
// to a sum, so a lane may take 8 neighbouring elements of each operand for its share of two products.
#include <cmath>

#include "cuda/experts/epilogues.cuh"

namespace mmops::cuda::experts {
namespace {

constexpr int kRows = 8, kColumns = 2 * kVecSize;
constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kRegisters = 80;
// The cache lines of each row that a warp has in flight. Three gain 1% on many tokens, and lose 5% on one.
[[maybe_unused]] constexpr int kLines = 2;

template <class Epilogue>
constexpr __host__ __device__ TileShape shape_for() {
  return {kRows, kColumns / Epilogue::kParts};
}

// A lane's rows of the matrix, and its packed row, which is null past the group's end.
struct LaneRows {
  const char *low, *high, *packed;
};

template <class Epilogue>
__device__ LaneRows rows_of(const GroupedGemm<Epilogue>& job, const Tile& tile) {
  const Groups& groups = job.groups;
  const int own = threadIdx.x % kWarpSize / 4;
  int row = tile.m.begin + own < tile.m.end ? tile.m.begin + own : -1;
  if (row >= 0 && job.a.is_gathered) row = groups.token(groups.source[row]);
  // The second half of the columns is the other part, or follows the first if the matrix goes on.
  const int apart = Epilogue::kParts == 2 ? job.n : tile.n + kVecSize < job.n ? kVecSize : 0;
  return {job.b.row(tile.group, tile.n + own), job.b.row(tile.group, tile.n + own + apart),
          row < 0 ? nullptr : job.a.row(0, row)};
}

// This warp's share of k.
template <class T>
__device__ void multiply(Sums& sums, const LaneRows& rows, int depth, bool& has_waited) {
  MMOPS_KEEP_LOOP
  for (int begin = threadIdx.x / kWarpSize * kPanelSide; begin < depth;
       begin += kLines * kWarps * kPanelSide) {
    uint4 low[2 * kLines] = {}, high[2 * kLines] = {}, x[2 * kLines] = {};
    const auto k = [&](int v) {
      return begin + v / 2 * kWarps * kPanelSide + (v % 2 * 4 + threadIdx.x % 4) * kVecSize;
    };
#pragma unroll
    for (int v = 0; v < 2 * kLines; ++v) {
      if (k(v) >= depth) continue;
      low[v] = load<uint4, /*kStreams=*/true>(rows.low + k(v) * sizeof(T));
      high[v] = load<uint4, /*kStreams=*/true>(rows.high + k(v) * sizeof(T));
    }
    if (!has_waited) pdl_wait_then_launch();
    has_waited = true;
#pragma unroll
    for (int v = 0; v < 2 * kLines; ++v)
      if (k(v) < depth && rows.packed) x[v] = load<uint4>(rows.packed + k(v) * sizeof(T));
#pragma unroll
    for (int v = 0; v < 2 * kLines; ++v) {
      mma<T>(sums, {low[v].x, high[v].x, low[v].y, high[v].y}, x[v].x, x[v].y);
      mma<T>(sums, {low[v].z, high[v].z, low[v].w, high[v].w}, x[v].z, x[v].w);
    }
  }
}

// A thread for each vector of the result adds up the warps' sums, in their order.
template <class T, class Epilogue>
__device__ void finish_tile(const GroupedGemm<Epilogue>& job, const Tile& tile,
                            const float (&partial)[kWarps][kRows][kColumns]) {
  const int row = threadIdx.x % kRows, vec = threadIdx.x / kRows;
  if (vec >= 2 / Epilogue::kParts) return;
  Cells<T, Epilogue::kParts, 1> cells{tile.m.begin + row, tile.m.end - tile.m.begin - row,
                                      tile.n + vec * kVecSize, job.n};
#pragma unroll
  for (int part = 0; part < Epilogue::kParts; ++part)
    cells.parts[part][0] = Vec<T, kVecSize>::of([&](int e) {
      float sum = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += partial[w][row][(vec + part) * kVecSize + e];
      return sum;
    });
  finish(job, cells);
}

template <class T, class Epilogue>
__global__ void __launch_bounds__(kThreads, resident_blocks(kThreads, kRegisters, kArchitecture))
    thin_gemm_kernel(const __grid_constant__ GroupedGemm<Epilogue> job, Faults faults) {
#if __CUDA_ARCH__ >= 800
  __shared__ __align__(kVecBytes) float partial[2][kWarps][kRows][kColumns];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  Schedule<false> schedule(shape_for<Epilogue>());
  Tile tile;

  // A second product reads its first weights while the product before it ends.
  bool has_waited = !job.is_second;
  if (has_waited) pdl_wait_then_launch();
  // The schedule reads these one after another.
  if (const int line = threadIdx.x * kWarpSize; line <= job.groups.count)
    prefetch_to_l1(job.groups.offsets + line);
  for (int number = blockIdx.x, turn = 0; schedule.find(job, number, tile); number += gridDim.x, turn ^= 1) {
    Sums sums = {};
    multiply<T>(sums, rows_of(job, tile), tile.k.end, has_waited);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      partial[turn][warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * kVecSize] = sums[i];
    __syncthreads();
    finish_tile<T>(job, tile, partial[turn]);
  }
  if (!has_waited) pdl_wait_then_launch();
  // The last blocks are the likeliest to have had less to do.
  check_plan(job.groups, (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x, gridDim.x * blockDim.x,
             faults);
#endif
}

}  // namespace

template <class Epilogue>
void run_thin(const GroupedGemm<Epilogue>& job, const Context& context) {
  // A block for each tile that keys drawn at random would make. A block with no tile wastes 2 µs, and tiles
  // with no block are taken in a second turn.
  const double groups = job.groups.count, used = groups * (1 - std::pow(1 - 1 / groups, job.groups.rows));
  const int64_t blocks = int64_t(std::ceil(used)) * ceil_div(job.n, shape_for<Epilogue>().n);
  visit_half(job.dtype, [&](auto type) {
    launch(thin_gemm_kernel<typename decltype(type)::type, Epilogue>, {blocks, kThreads}, context, job,
           context.faults);
  });
}

template void run_thin(const GroupedGemm<StoreProduct>&, const Context&);
template void run_thin(const GroupedGemm<GateProduct>&, const Context&);

}  // namespace mmops::cuda::experts
