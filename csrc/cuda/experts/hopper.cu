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
#include "cuda/experts/tickets.cuh"

namespace mmops::cuda::experts {
namespace {

using namespace hopper;

constexpr int kAPanels = 2, kBPanels = 4, kStages = 4;
constexpr int kConsumerWarps = kAPanels * kWarpgroupSize / kWarpSize;
constexpr int kThreads = (1 + kAPanels) * kWarpgroupSize;

struct Stage {
  char a[kAPanels][kPanelBytes], b[kBPanels][kPanelBytes];
};

struct Shared {
  Stage stages[kStages];
  char staging[kConsumerWarps][kStagingBytes];
  Barrier full[kStages], empty[kStages];
  TicketBoard board;
};
static_assert(2 * kStages <= TicketBoard::kEntries);

template <class Epilogue>
struct Params {
  CUtensorMap a, b;
  GroupedGemm<Epilogue> job;
  Faults faults;
  int cluster_size;
  int* counter;  // of `Tickets`

  __host__ __device__ TileShape shape() const {
    return {cluster_size * kAPanels * kPanelSide, kBPanels * kPanelSide / Epilogue::kParts};
  }
  __device__ bool gathers() const { return job.a.is_gathered || job.b.is_gathered; }
  __device__ int rank() const { return blockIdx.x & (cluster_size - 1); }
  __device__ int first_row(const Tile& tile, int panel) const {
    return tile.m.begin + (panel * cluster_size + rank()) * kPanelSide;
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kProducerRegisters = 72, kConsumerRegisters = 216;  // all of the SM's, between them

// A place in the ring, and the parity of its barriers' phase on this lap.
struct Cursor {
  unsigned count = 0;

  __device__ int stage() const { return count % kStages; }
  __device__ int parity() const { return count / kStages % 2; }
};

enum class Gathered { kNone, kA, kB };

// A warp's part in loading a tile by TMA. Issuing a load is slow, so each warp has its own: a panel of `b` if
// the block fetches that, and else or as well a panel of `a`. With the gathers, every warp has some part in
// every stage, so none can fall a lap behind.
template <bool kIsAKMajor, bool kIsBKMajor, Gathered kGathered, class Epilogue>
__device__ void load_boxes(const Params<Epilogue>& params, const Tile& tile, int k, int warp, Stage& stage,
                           Barrier& full) {
  constexpr bool kLoadsA = kGathered != Gathered::kA, kLoadsB = kGathered != Gathered::kB;
  constexpr int kPerPart = kBPanels / Epilogue::kParts;
  const auto& job = params.job;
  const int row = params.first_row(tile, warp / 2),
            column = warp / kPerPart * job.n + tile.n + warp % kPerPart * kPanelSide;
  const int3 a_box = box_at<!kIsAKMajor, kIsAKMajor>(job.a, tile, row, k),
             b_box = box_at<!kIsAKMajor, kIsBKMajor>(job.b, tile, column, k);
  if (!elect_one()) return;
  if (kLoadsB && (warp & (params.cluster_size - 1)) == params.rank())
    load_box(shared_address(stage.b[warp]), params.b, b_box, full, params.cluster_size);
  if (kLoadsA && warp % 2 != params.rank())
    load_box(shared_address(stage.a[warp / 2]), params.a, a_box, full, 1);
  if (warp == 0) full.arrive_expecting(kLoadsA * sizeof(stage.a) + kLoadsB * sizeof(stage.b));
}

// Some steps before a tile ends, the next one is drawn. Later it is found, and its first rows are looked up.
constexpr int kDrawSteps = 6, kFindSteps = 4;

template <bool kIsAKMajor, bool kIsBKMajor, Gathered kGathered, class Epilogue>
__device__ void fill_stages(const Params<Epilogue>& params, Shared& shared) {
  constexpr bool kIsOuter = !kIsAKMajor, kGathersB = kGathered == Gathered::kB;
  using Copier = PanelCopier<kIsAKMajor, kGathersB ? kBPanels : kAPanels>;
  const auto& job = params.job;
  const Operand& operand = kGathersB ? job.b : job.a;
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const auto window = [&](const Tile& tile) {
    return kGathersB ? Window{tile.n, kPanelSide, job.n}
                     : Window{params.first_row(tile, 0), params.cluster_size * kPanelSide, tile.m.end};
  };

  Tickets tickets(kIsOuter ? nullptr : params.counter, shared.board, params.cluster_size);
  Schedule<kIsOuter> schedule(params.shape());
  Cursor cursor;
  Tile next;
  int key = 0;
  const auto find_next = [&] {
    if (!schedule.find(job, tickets.number(), next)) return false;
    if constexpr (kGathered != Gathered::kNone)
      key = Copier::first_key(operand, job.groups, next, next.first_k(kIsOuter), window(next));
    return true;
  };

  for (bool has_next = find_next(); has_next;) {
    const Tile tile = next;
    Copier copier(operand, job.groups, tile, tile.first_k(kIsOuter), window(tile), key);
    int k = tile.first_k(kIsOuter);
    const auto fill_all_but = [&](int steps) {
      MMOPS_KEEP_LOOP
      for (; k < tile.k.end - steps * kStepDepth; k += kStepDepth, ++cursor.count) {
        Stage& stage = shared.stages[cursor.stage()];
        Barrier& full = shared.full[cursor.stage()];
        shared.empty[cursor.stage()].wait(cursor.parity() ^ 1);
        load_boxes<kIsAKMajor, kIsBKMajor, kGathered>(params, tile, k, warp, stage, full);
        if constexpr (kGathered != Gathered::kNone) {
          copier.copy_stage(shared_address(kGathersB ? stage.b[0] : stage.a[0]));
          full.arrive_after_copies();
        }
      }
    };
    if constexpr (!kIsOuter) {
      fill_all_but(kDrawSteps);
      tickets.draw();
      fill_all_but(kFindSteps);
    }
    tickets.advance</*kHasDrawn=*/true>();
    has_next = find_next();
    fill_all_but(0);
  }
}

template <bool kIsAKMajor, bool kIsBKMajor, class Epilogue>
__device__ void produce(const Params<Epilogue>& params, Shared& shared) {
  if (params.job.a.is_gathered) return fill_stages<kIsAKMajor, kIsBKMajor, Gathered::kA>(params, shared);
  if constexpr (!kIsAKMajor)
    if (params.job.b.is_gathered) return fill_stages<kIsAKMajor, kIsBKMajor, Gathered::kB>(params, shared);
  fill_stages<kIsAKMajor, kIsBKMajor, Gathered::kNone>(params, shared);
}

// The backward of the gate reads what the forward kept. A warp asks L2 for its rows of that in time.
constexpr int kPrefetchSteps = 4;

__device__ void prefetch_inputs(const GroupedGemm<GateProductBackward>& job, const Tile& tile,
                                int first_row) {
  const int lane = threadIdx.x % kWarpSize, row = first_row + lane / 2;
  if (row >= tile.m.end) return;
  prefetch_bytes(job.epilogue.product + ((int64_t(row) * 2 + lane % 2) * job.n + tile.n) * 2,
                 min(job.n - tile.n, kBPanels * kPanelSide) * 2);
  if (const int key = job.groups.source[row]; job.epilogue.weights && within(key, job.groups.rows))
    prefetch_to_l1(job.epilogue.weights + key);
}

template <class T, bool kIsAKMajor, bool kIsBKMajor, class Epilogue>
__device__ void consume(const Params<Epilogue>& params, Shared& shared) {
  constexpr bool kIsBackward = std::is_same_v<Epilogue, GateProductBackward>;
  // Beside the next tile's sums, the backward has registers for only a row at a time, which is slower.
  constexpr bool kOverlaps = !kIsBackward;
  const auto& job = params.job;
  const int thread = threadIdx.x - kWarpgroupSize, lane = thread % kWarpSize;
  const int warp = __shfl_sync(kFullWarp, thread / kWarpSize, 0), panel = warp / 4;
  check_plan(job.groups, blockIdx.x * kConsumerWarps * kWarpSize + thread,
             gridDim.x * kConsumerWarps * kWarpSize, params.faults);

  Drain<T, Epilogue, kBPanels, 4 / Epilogue::kParts> drain(job, shared.staging[warp]);
  Tickets tickets(kIsAKMajor ? params.counter : nullptr, shared.board, params.cluster_size);
  Schedule<!kIsAKMajor> schedule(params.shape());
  Cursor cursor;
  const auto release = [&](Cursor done) {
    if (lane < params.cluster_size) shared.empty[done.stage()].arrive_in(lane);
  };
  for (Tile tile; schedule.find(job, tickets.number(), tile); tickets.advance</*kHasDrawn=*/false>()) {
    const int steps = tile.steps();
    const int first_row = params.first_row(tile, panel), row = first_row + warp % 4 * kWarpRows;
    // All lanes agree. A vote tells the compiler so, and the loop below then counts in uniform registers.
    if (__all_sync(kFullWarp, first_row >= tile.m.end)) {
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
      if (params.gathers()) fence_async_proxy();
      begin_products();
#pragma unroll
      for (int k = 0; k < kStepDepth; k += 16)
        wgmma<T, kIsAKMajor, kIsBKMajor>(sums, advanced(a, k * (kIsAKMajor ? 2 : kLineBytes)),
                                         advanced(b, k * (kIsBKMajor ? 2 : kLineBytes)));
      commit_products();
      wait_for_products<1>();
      if (step > 0) release({cursor.count - 1});
      // The warpgroups take turns, so that one of them keeps the tensor cores busy.
      if (kOverlaps && step % 2 == panel && !drain.is_empty()) drain.step();
      if constexpr (kIsBackward)
        if (step == max(steps - kPrefetchSteps, 0)) prefetch_inputs(job, tile, row);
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

template <class T, class Epilogue, bool kIsAKMajor, bool kIsBKMajor>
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
  if (threadIdx.x < TicketBoard::kEntries) shared.board.numbers[threadIdx.x] = 0;
  sync_cluster();
  pdl_wait_then_launch();

  // No block leaves while another may still signal it.
  if (threadIdx.x < kWarpgroupSize) {
    give_up_registers<kProducerRegisters>();
    produce<kIsAKMajor, kIsBKMajor>(params, shared);
    sync_cluster();
  } else {
    take_registers<kConsumerRegisters>();
    consume<T, kIsAKMajor, kIsBKMajor>(params, shared);
    sync_cluster();
  }
#endif
}

__global__ void clear_kernel(int* counter) {
  pdl_wait();
  *counter = 0;
}

}  // namespace

template <class Epilogue>
void run_hopper(const GroupedGemm<Epilogue>& job, const Context& context) {
  visit_layout(job, [&](auto type, auto is_a_k_major, auto is_b_k_major) {
    const auto kernel =
        hopper_gemm_kernel<typename decltype(type)::type, Epilogue, is_a_k_major, is_b_k_major>;
    // This also gives a new thread the context that encoding a map needs.
    allow_shared_bytes(kernel, sizeof(Shared), context);
    const int size = cluster_size(job);
    Params<Epilogue> params{map_of(job, job.a, context), map_of(job, job.b, context), job, context.faults,
                            size};
    const auto counter = context.scratch(draws_tickets(job) ? sizeof(int) : 0);
    if ((params.counter = static_cast<int*>(counter.get())))
      launch(clear_kernel, {1, 1}, context, params.counter);
    const int64_t clusters = min<int64_t>(most_tiles(job, params.shape()), context.device.sm_count / size);
    launch(kernel, {clusters * size, kThreads, sizeof(Shared), size}, context, params);
  });
}

template void run_hopper(const GroupedGemm<StoreProduct>&, const Context&);
template void run_hopper(const GroupedGemm<GateProduct>&, const Context&);
template void run_hopper(const GroupedGemm<GateProductBackward>&, const Context&);

}  // namespace mmops::cuda::experts
