// The grouped product for sm_90a. See Note [Grouped products] and Note [Panels].
//
// A block stays on its SM, and takes tiles of 128 x 256 in turn. One warpgroup fills a ring of stages: by
// TMA, or by cp.async where rows are gathered. Two more multiply 64 rows each, and skip those if the group
// has ended. They round a tile's sums into other registers, and run its epilogue between the next tile's
// products.
//
// The blocks of a cluster take alternate runs of 64 rows, so that a group's last tile loads them evenly. Each
// fetches its share of `b` for all.
#include "cuda/experts/copier.cuh"
#include "cuda/experts/epilogues.cuh"
#include "cuda/experts/tensor_maps.cuh"
#include "cuda/primitives/hopper.cuh"

namespace mmops::cuda::experts {
namespace {

using namespace hopper;

constexpr int kAPanels = 2, kBPanels = 4, kStages = 4;
constexpr int kConsumerWarps = kAPanels * kWarpgroupSize / kWarpSize;
constexpr int kThreads = (1 + kAPanels) * kWarpgroupSize;
constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;

struct Stage {
  char a[kAPanels][kPanelBytes], b[kBPanels][kPanelBytes];
};

struct Shared {
  Stage stages[kStages];
  char staging[kConsumerWarps][kStagingBytes];
  Barrier full[kStages], empty[kStages];
};

template <class Epilogue>
struct Params {
  CUtensorMap a, b;
  GroupedGemm<Epilogue> job;
  Faults faults;
  int cluster_size;
  int knobs;

  __host__ __device__ TileShape shape() const {
    return {cluster_size * kAPanels * kPanelSide, kBPanels * kPanelSide / Epilogue::kParts};
  }
  __device__ bool gathers() const { return job.a.is_gathered || job.b.is_gathered; }
  __device__ int rank() const { return blockIdx.x & (cluster_size - 1); }
  __device__ int first_row(const Tile& tile, int panel) const {
    return tile.m.begin + (panel * cluster_size + rank()) * kPanelSide;
  }
};

// This block's tiles.
template <bool kIsOuter, class Epilogue>
class Tiles {
 public:
  __device__ explicit Tiles(const Params<Epilogue>& params)
      : params_(params), schedule_(params.shape()), number_(blockIdx.x / params.cluster_size) {}

  __device__ bool next(Tile& tile) {
    const bool is_found = schedule_.find(params_.job, number_, tile);
    number_ += gridDim.x / params_.cluster_size;
    return is_found;
  }

 private:
  const Params<Epilogue>& params_;
  Schedule<kIsOuter> schedule_;
  int number_;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A place in the ring, and the parity of its barriers' phase on this lap.
struct Cursor {
  unsigned count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ int parity() const { return count / kStages % 2; }
};

// Fills the stages of a tile. `gather` is given each, for the panels that TMA does not load.
//
// Issuing a load by TMA is slow, so each warp has its own: a panel of `b` if the block fetches that, and else
// or as well a panel of `a`. Every warp has some part in every stage, so none can fall a lap behind.
template <bool kIsAKMajor, bool kIsBKMajor, class Epilogue, class Gather>
__device__ void fill_stages(const Params<Epilogue>& params, Shared& shared, Cursor& cursor, const Tile& tile,
                            Gather gather) {
  constexpr int kPerPart = kBPanels / Epilogue::kParts;
  const auto& job = params.job;
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0), a_panel = warp / 2;
  const bool loads_a = !job.a.is_gathered && warp % 2 != params.rank();
  const bool loads_b = !job.b.is_gathered && (warp & (params.cluster_size - 1)) == params.rank();
  const int bytes = ((job.a.is_gathered ? 0 : kAPanels) + (job.b.is_gathered ? 0 : kBPanels)) * kPanelBytes;
  const int row = params.first_row(tile, a_panel),
            column = warp / kPerPart * job.n + tile.n + warp % kPerPart * kPanelSide;

  MMOPS_KEEP_LOOP
  for (int k = tile.first_k(!kIsAKMajor); k < tile.k.end; k += kStepDepth, ++cursor.count) {
    Stage& stage = shared.stages[cursor.stage()];
    Barrier& full = shared.full[cursor.stage()];
    const int3 a_box = box_at<!kIsAKMajor, kIsAKMajor>(job.a, tile, row, k),
               b_box = box_at<!kIsAKMajor, kIsBKMajor>(job.b, tile, column, k);
    shared.empty[cursor.stage()].wait(cursor.parity() ^ 1);
    gather(stage, full);
    if (elect_one()) {
      if (loads_b) load_box(shared_address(stage.b[warp]), params.b, b_box, full, params.cluster_size);
      if (loads_a) load_box(shared_address(stage.a[a_panel]), params.a, a_box, full, 1);
      if (warp == 0) full.arrive_expecting(bytes);
    }
  }
}

// With one operand gathered. A tile's first rows are looked up while the tile before it loads.
template <bool kIsAKMajor, bool kIsBKMajor, bool kGathersA, class Epilogue>
__device__ void produce_gathered(const Params<Epilogue>& params, Shared& shared) {
  using Copier = PanelCopier<kIsAKMajor, kGathersA ? kAPanels : kBPanels>;
  const Operand& operand = kGathersA ? params.job.a : params.job.b;
  const Groups& groups = params.job.groups;
  const auto window = [&](const Tile& tile) {
    return kGathersA ? Window{params.first_row(tile, 0), params.cluster_size * kPanelSide, tile.m.end}
                     : Window{tile.n, kPanelSide, params.job.n};
  };

  Tiles<!kIsAKMajor, Epilogue> tiles(params);
  Cursor cursor;
  Tile next;
  int key;
  const auto look_ahead = [&] {
    if (!tiles.next(next)) return false;
    key = Copier::first_key(operand, groups, next, next.first_k(!kIsAKMajor), window(next));
    return true;
  };
  for (bool has_next = look_ahead(); has_next;) {
    const Tile tile = next;
    Copier copier(operand, groups, tile, tile.first_k(!kIsAKMajor), window(tile), key);
    has_next = look_ahead();
    fill_stages<kIsAKMajor, kIsBKMajor>(params, shared, cursor, tile, [&](Stage& stage, Barrier& full) {
      copier.copy_stage(shared_address(kGathersA ? stage.a[0] : stage.b[0]));
      full.arrive_after_copies();
    });
  }
}

template <bool kIsAKMajor, bool kIsBKMajor, class Epilogue>
__device__ void produce(const Params<Epilogue>& params, Shared& shared) {
  if (params.job.a.is_gathered) return produce_gathered<kIsAKMajor, kIsBKMajor, true>(params, shared);
  if constexpr (!kIsAKMajor)
    if (params.job.b.is_gathered) return produce_gathered<kIsAKMajor, kIsBKMajor, false>(params, shared);
  Tiles<!kIsAKMajor, Epilogue> tiles(params);
  Cursor cursor;
  for (Tile tile; tiles.next(tile);)
    fill_stages<kIsAKMajor, kIsBKMajor>(params, shared, cursor, tile, [](Stage&, Barrier&) {});
}

// The backward of the gate reads what the forward kept. A warp asks L2 for its rows of that in time.
constexpr int kPrefetchSteps = 3;

__device__ void prefetch_inputs(const GroupedGemm<GateProductBackward>& job, const Tile& tile,
                                int first_row) {
  const int lane = threadIdx.x % kWarpSize, row = first_row + lane / 2;
  if (row >= tile.m.end) return;
  prefetch_bytes(job.epilogue.product + ((int64_t(row) * 2 + lane % 2) * job.n + tile.n) * 2,
                 min(job.n - tile.n, kBPanels * kPanelSide) * 2);
  if (const int key = job.groups.source[row]; job.epilogue.weights && within(key, job.groups.rows))
    prefetch_to_l1(job.epilogue.weights + key);
}

template <class T, bool kIsAKMajor, bool kIsBKMajor, bool kOverlap, class Epilogue>
__device__ void consume(const Params<Epilogue>& params, Shared& shared) {
  constexpr bool kIsBackward = std::is_same_v<Epilogue, GateProductBackward>;
  constexpr bool kOverlaps = kOverlap || !kIsBackward;
  const auto& job = params.job;
  const int thread = threadIdx.x - kWarpgroupSize, lane = thread % kWarpSize;
  const int warp = __shfl_sync(kFullWarp, thread / kWarpSize, 0), panel = warp / 4;
  check_plan(job.groups, blockIdx.x * kConsumerWarps * kWarpSize + thread,
             gridDim.x * kConsumerWarps * kWarpSize, params.faults);

  // Beside the next tile's sums, the backward of the gate has registers for one row at a time.
  Drain<T, Epilogue, kBPanels, kIsBackward ? (kOverlaps ? 1 : 4) : 4 / Epilogue::kParts> drain(
      job, shared.staging[warp]);
  Tiles<!kIsAKMajor, Epilogue> tiles(params);
  Cursor cursor;
  const auto release = [&](Cursor done) {
    if (lane < params.cluster_size) shared.empty[done.stage()].arrive_in(lane);
  };
  for (Tile tile; tiles.next(tile);) {
    const int steps = tile.steps();
    const int first_row = params.first_row(tile, panel), row = first_row + warp % 4 * kWarpRows;
    if (first_row >= tile.m.end) {
      MMOPS_KEEP_LOOP
      for (int step = 0; step < steps; ++step, ++cursor.count) {
        shared.full[cursor.stage()].wait(cursor.parity());
        release(cursor);
      }
      continue;
    }

    Sums sums[kBPanels * kRowVecs] = {};
    pin(sums);
    MMOPS_KEEP_LOOP
    for (int step = 0; step < steps; ++step, ++cursor.count) {
      const Stage& stage = shared.stages[cursor.stage()];
      const uint64_t a = matrix_descriptor(stage.a[panel], kPanelBytes),
                     b = matrix_descriptor(stage.b, kPanelBytes);
      shared.full[cursor.stage()].wait(cursor.parity());
      if (params.gathers() && !(params.knobs & 1)) fence_async_proxy();
      begin_products();
#pragma unroll
      for (int k = 0; k < kStepDepth; k += 16)
        wgmma<T, kIsAKMajor, kIsBKMajor>(sums, advanced(a, k * (kIsAKMajor ? 2 : kLineBytes)),
                                         advanced(b, k * (kIsBKMajor ? 2 : kLineBytes)));
      commit_products();
      wait_for_products<1>();
      if (step > 0) release({cursor.count - 1});
      if (kOverlaps && !drain.is_empty()) drain.step();
      if constexpr (kIsBackward)
        if (step == max(steps - kPrefetchSteps - (params.knobs >> 1), 0)) prefetch_inputs(job, tile, row);
    }
    wait_for_products<0>();
    pin(sums);
    if (steps > 0) release({cursor.count - 1});
    if (kOverlaps) drain.flush();
    drain.fill(sums, tile, row);
    if (!kOverlaps) drain.flush();
  }
  if (kOverlaps) drain.flush();
}

#endif

template <class T, class Epilogue, bool kIsAKMajor, bool kIsBKMajor, bool kOverlap>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_gemm_kernel(const __grid_constant__ Params<Epilogue> params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char memory[];  // the swizzle goes by the address
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1 + (params.gathers() ? kWarpgroupSize : 0));
    shared.empty[threadIdx.x].init(params.cluster_size * kConsumerWarps);
    fence_async_proxy();
  }
  sync_cluster();
  pdl_wait_then_launch();

  // No block leaves while another may still signal it.
  if (threadIdx.x < kWarpgroupSize) {
    give_up_registers<kProducerRegisters>();
    produce<kIsAKMajor, kIsBKMajor>(params, shared);
    sync_cluster();
  } else {
    take_registers<kConsumerRegisters>();
    consume<T, kIsAKMajor, kIsBKMajor, kOverlap>(params, shared);
    sync_cluster();
  }
#endif
}

}  // namespace

template <class Epilogue>
void run_hopper(const GroupedGemm<Epilogue>& job, const Context& context) {
  visit_layout(job, [&](auto type, auto is_a_k_major, auto is_b_k_major) {
    using T = typename decltype(type)::type;
    const auto kernel = knob("OVERLAP", 1)
                            ? hopper_gemm_kernel<T, Epilogue, is_a_k_major, is_b_k_major, true>
                            : hopper_gemm_kernel<T, Epilogue, is_a_k_major, is_b_k_major,
                                                 !std::is_same_v<Epilogue, GateProductBackward>>;
    allow_shared_bytes(kernel, sizeof(Shared),
                       context);  // it also gives a new thread the context that a map needs
    const int size = job.b.is_gathered ? 1 : knob("CLUSTER", cluster_size(job));
    Params<Epilogue> params{
        map_of(job, job.a, context), map_of(job, job.b, context), job, context.faults, size, knob("BITS", 0)};
    params.job.knobs = knob("EP", 0);
    const int64_t clusters = min<int64_t>(most_tiles(job, params.shape()), context.device.sm_count / size);
    launch(kernel, {clusters * size, kThreads, sizeof(Shared), size}, context, params);
  });
}

template void run_hopper(const GroupedGemm<StoreProduct>&, const Context&);
template void run_hopper(const GroupedGemm<GateProduct>&, const Context&);
template void run_hopper(const GroupedGemm<GateProductBackward>&, const Context&);

}  // namespace mmops::cuda::experts
