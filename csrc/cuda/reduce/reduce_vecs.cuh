// The row reducer for contiguous rows. A task is a short segment, or one piece of a long one: see
// Note [Long segments].
//
// A block works in three phases: a thread to a task, to find its entries; a thread to an entry, to find its
// row; and a thread to a vector of columns, to stream a task's rows. So each index is loaded and checked
// once, and the streaming loop sees only pointers in shared memory, which leaves its registers for loads.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/reduce/accessors.cuh"
#include "cuda/reduce/tiling.cuh"

namespace mmops::cuda::reduce_vecs {

constexpr int kLookupsInFlight = 4;

struct Task {
  char *out, *base, *own;  // the block's part of these rows; `out` is null if there is nothing to do
  int64_t owner, first_entry;
  int begin, end;  // among the terms of the block
};

// One block's work, phase by phase.
template <class Reducer, class Shape>
struct Block {
  using T = typename Reducer::Element;
  using Acc = typename Reducer::Value;
  using Accessor = typename Shape::Accessor;
  static constexpr int kColumns = kVecBytes / sizeof(T);  // of a thread
  using Elements = Vec<T, kColumns>;
  // An entry's rival row, or its weight.
  using Extra = std::conditional_t<Reducer::kComparesRows, char*, Acc>;

  const Reduction& job;
  Reducer reducer;
  const Tiling& tiling;
  const Partials<Reducer>& partials;
  Tiling::Tile tile;
  Task* tasks;
  Term* rows;
  Extra* extras;

  // A sum takes its base as one more term, the last, so that it is in flight with the others.
  static constexpr bool kAddsBase = std::is_same_v<Reducer, Sum<T>>;

  __host__ __device__ static bool has_extras(const Reduction& job) {
    return Reducer::kComparesRows || job.weights;
  }

  // Where this block's part of a row starts.
  __device__ int64_t part() const {
    return partials.columns.begin * sizeof(T) + int64_t(tile.part) * tiling.part_bytes;
  }
  __device__ char* part_of(const Rows& of, int64_t row) const { return of ? of[row].data + part() : nullptr; }

  __device__ Window window() const {
    return {tile.part == 0 ? 0 : -kVecBytes,
            int(min<int64_t>(partials.columns.end * sizeof(T) - part(), tiling.part_bytes))};
  }

  template <class Segmentation>
  __device__ Task find_task(const Segmentation& segmentation, int64_t id, const Faults& faults) const {
    Chunks::Piece piece;
    if (tile.of_chunks && id < partials.chunks.count) {
      piece = partials.chunks.piece(segmentation, id, faults);
      if (tile.part == 0) partials.record(id, piece);
    } else if (!tile.of_chunks && id < segmentation.segments) {
      piece = partials.chunks.whole(segmentation, id, faults);
    }
    const int64_t target = piece.segment.target;
    if (target < 0) return {};
    char* base = tile.of_chunks ? nullptr : part_of(job.base, target);
    return {part_of(job.out, target),
            base,
            Reducer::kComparesRows ? part_of(job.own, target) : nullptr,
            piece.owner,
            piece.span.begin,
            0,
            int(piece.span.size()) + (kAddsBase && base)};
  }

  // Starts this block's part of a row on its way to L2, which takes no registers.
  __device__ void prefetch(const char* part) const {
    const int bytes = window().end;
    MMOPS_KEEP_LOOP
    for (int byte = 0; byte < bytes; byte += kLineBytes) prefetch_to_l2(part + byte);
    if (!Accessor::kIsAligned && bytes > 0) prefetch_to_l2(part + bytes - 1);
  }

  template <class Segmentation>
  __device__ int64_t weight_of(int64_t entry) const {
    if constexpr (Segmentation::kHasHeads && Accessor::kIsAligned && kAddsBase)
      return entry * job.heads + tiling.head_parts.div(tiling.first_part + tile.part);
    return entry;
  }

  // Fills `rows` and `extras` for tasks [first, last), each of which gets an equal share of the threads.
  template <class Segmentation>
  __device__ void find_rows(const Segmentation& segmentation, int first, int last,
                            const Faults& faults) const {
    const int share_log2 = __clz(last - first - 1) - __clz(kThreads - 1), share = 1 << share_log2;
    const int id = first + (threadIdx.x >> share_log2);
    if (id >= last) return;
    const Task& task = tasks[id];
    const bool adds_base = kAddsBase && task.base;
    const int size = task.end - task.begin - adds_base, begin = task.begin - tasks[first].begin;
    if constexpr (kAddsBase) {
      if (adds_base && (threadIdx.x & (share - 1)) == 0) {
        rows[begin + size] = Accessor::term(job.base.bounds, task.base - part(), job.row_bytes, part());
        if (job.weights) extras[begin + size] = 1;
      }
    }
    MMOPS_KEEP_LOOP
    for (int batch = threadIdx.x & (share - 1); batch < size; batch += kLookupsInFlight * share) {
      // Past the end the last entry is looked up again, which is cheaper than a branch around each load.
      const auto rank = [&](int j) { return min(batch + j * share, size - 1); };
      decltype(segmentation.row(0, 0)) loaded[kLookupsInFlight];
#pragma unroll
      for (int j = 0; j < kLookupsInFlight; ++j)
        loaded[j] = segmentation.row(task.owner, task.first_entry + rank(j));
#pragma unroll
      for (int j = 0; j < kLookupsInFlight; ++j)
        if (batch + j * share < size) rows[begin + rank(j)].number = loaded[j];
    }
    MMOPS_KEEP_LOOP
    for (int i = threadIdx.x & (share - 1); i < size; i += share) {
      const int64_t row = rows[begin + i].number;
      const bool is_live = names_row<Segmentation>(row, job.rows, faults);
      const char* address = is_live ? job.rows[row].data : nullptr;
      rows[begin + i] = address ? Accessor::term(job.rows.bounds, address, job.row_bytes, part()) : Term{};
      if (address && tiling.prefetches && !tile.of_chunks) prefetch(address + part());
      if constexpr (Reducer::kComparesRows)
        extras[begin + i] = is_live ? part_of(job.rivals, row) : nullptr;
      else if (job.weights)
        extras[begin + i] = job.weights.template get<T>(weight_of<Segmentation>(task.first_entry + i));
    }
  }

  // Reduces one thread's columns of one task, whose terms are [begin, end) of `rows`.
  __device__ void stream(int task, int column, int begin, int end) const {
    constexpr int kRows = Shape::kRows;
    const Accessor accessor(window(), column, tile.of_chunks ? nullptr : tasks[task].out);
    if (accessor.byte >= window().end) return;

    Elements own{};
    if constexpr (Reducer::kComparesRows) own = {accessor.read(job.own, tasks[task].own)};
    // Bytes are summed in 32 bits: one dp4a picks a byte out, multiplies it by the weight and adds it.
    std::conditional_t<sizeof(T) == 1, uint32_t, typename Reducer::State> states[kColumns];
#pragma unroll
    for (auto& state : states) state = reducer.identity();
    int unread = end - begin;
    MMOPS_KEEP_LOOP
    for (int entry = begin; entry < end; entry += kRows) {
      if (const int next = entry + kRows + column % kRows; next < end) accessor.prefetch(rows[next]);
      Elements rivals[kRows] = {};
      if constexpr (Reducer::kComparesRows) {
#pragma unroll
        for (int r = 0; r < kRows; ++r)
          if (entry + r < end && extras[entry + r])
            rivals[r] = {accessor.read(job.rivals, extras[entry + r])};
      }
      accessor.template for_each<kRows>(rows + entry, end - entry, [&](int r, uint4 vec) {
        --unread;
        const Elements value{vec};
        Acc weight(1);
        if constexpr (!Reducer::kComparesRows)
          if (job.weights) weight = extras[entry + r];
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          if constexpr (Reducer::kComparesRows)
            states[i] = reducer.add(states[i], reducer.term(value[i], rivals[r][i], own[i]));
          else if constexpr (sizeof(T) == 1)
            states[i] = __dp4a(Vec<uint32_t, 4>{vec}[i / 4], uint32_t(weight) << i % 4 * 8, states[i]);
          else
            states[i] = reducer.add(states[i], multiply(weight, value[i]));
        }
      });
    }
    if constexpr (Reducer::kAddsFaultyAsZero)
      for (auto& state : states) state = unread > 0 ? reducer.add(state, 0) : state;

    if (tile.of_chunks) {
      auto* partial = &partials.at(tile.first_task + task,
                                   (int64_t(tile.part) * tiling.row_threads.divisor() + column) * kColumns);
#pragma unroll
      for (int i = 0; i < kColumns; ++i)
        if (accessor.holds(i * sizeof(T))) partial[i] = states[i];
    } else {
      const Elements base{!kAddsBase && tasks[task].base ? accessor.read(job.base, tasks[task].base)
                                                         : uint4{}};
      const auto finished = [&](int i) { return reducer.finish(states[i], base[i], end - begin); };
      if constexpr (kAddsBase) {  // one test of the kind, rather than one for each column
        const auto summed = [&](int i) { return states[i]; };
        accessor.write(
            tasks[task].out,
            (reducer.kind == ReduceKind::kSum ? Elements::of(summed) : Elements::of(finished)).bits);
      } else {
        accessor.write(tasks[task].out, Elements::of(finished).bits);
      }
    }
  }
};

template <class Shape, class Segmentation, class Reducer>
__device__ __forceinline__ void reduce_tile(const Segmentation& segmentation, const Reduction& job,
                                            Reducer reducer, const Tiling& tiling, Tiling::Tile tile,
                                            const Partials<Reducer>& partials, const Faults& faults) {
  using Work = Block<Reducer, Shape>;
  using BlockScan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ BlockScan::TempStorage scratch;
  extern __shared__ uint4 shared_memory[];
  Task* tasks = reinterpret_cast<Task*>(shared_memory);
  Term* rows = reinterpret_cast<Term*>(tasks + tiling.tasks);
  const Work work{job,  reducer, tiling, partials,
                  tile, tasks,   rows,   reinterpret_cast<typename Work::Extra*>(rows + tiling.capacity)};
  const int count = tile.tasks;

  Task mine =
      threadIdx.x < count ? work.find_task(segmentation, tile.first_task + threadIdx.x, faults) : Task{};
  if (mine.base) work.prefetch(mine.base);
  BlockScan(scratch).ExclusiveSum(mine.end, mine.begin);
  mine.end += mine.begin;
  if (threadIdx.x < count) tasks[threadIdx.x] = mine;
  // Rows of no width have no address, but their indices are still checked.
  if (!__syncthreads_or(mine.out || mine.end > mine.begin)) return;

  for (int first = 0, last; first < count; first = last) {
    // Takes as many tasks as have room for their terms. The barrier also ends the use of the terms before.
    const int begin = tasks[first].begin;
    last = __syncthreads_count(threadIdx.x < count && tasks[threadIdx.x].end - begin <= tiling.capacity);
    work.find_rows(segmentation, first, last, faults);
    __syncthreads();
    const int row_threads = tiling.row_threads.divisor();
    MMOPS_KEEP_LOOP
    for (int item = first * row_threads + threadIdx.x; item < last * row_threads; item += kThreads) {
      const int task = tiling.row_threads.div(item);
      if (tasks[task].out)
        work.stream(task, item - task * row_threads, tasks[task].begin - begin, tasks[task].end - begin);
    }
  }
}

template <class Segmentation, class Reducer, class Shape>
__global__ void __launch_bounds__(kThreads, Shape::kBlocksPerSm)
    kernel(const __grid_constant__ Segmentation segmentation, const __grid_constant__ Reduction job,
           Reducer reducer, const __grid_constant__ Tiling tiling,
           const __grid_constant__ Partials<Reducer> partials, Faults faults) {
  if constexpr (!Segmentation::kHasMean) reducer.kind = ReduceKind::kSum;  // lets the compiler drop the mean
  Tiling::Tile tile = tiling.tile(blockIdx.x);
  pdl_wait();
  if (Segmentation::kAreRuns && job.only_if.is_false()) return;
  MMOPS_KEEP_LOOP
  for (uint32_t block = blockIdx.x;; tile = tiling.tile(block)) {
    reduce_tile<Shape>(segmentation, job, reducer, tiling, tile, partials, faults);
    if (!Segmentation::kAreRuns || (block += gridDim.x) >= tiling.blocks()) return;
    __syncthreads();
  }
}

template <class Accessor, int kRows, int kRegisters, class Segmentation, class Reducer>
void run(Shape<Accessor, kRows, kRegisters> shape, const Segmentation& segmentation, const Reduction& job,
         Reducer reducer, const Partials<Reducer>& partials, const Context& context) {
  using Work = Block<Reducer, decltype(shape)>;
  const int term_bytes = sizeof(Term) + Work::has_extras(job) * sizeof(typename Work::Extra);
  // Each thread writes an aligned vector of the output, whose rows may start anywhere in one.
  const int64_t bytes =
      partials.columns.size() * sizeof(typename Work::T) + kVecBytes - job.out.access().width();
  const Tiling tiling(segmentation, job, partials.chunks.count,
                      partials.columns.begin * sizeof(typename Work::T), ceil_div(bytes, kVecBytes),
                      term_bytes, Accessor::kIsAligned);
  const size_t shared_bytes = tiling.tasks * sizeof(Task) + tiling.capacity * term_bytes;
  // Only runs have a condition. Even blocks that return at once take time to start, so there are fewer then.
  const int64_t most_blocks =
      job.only_if.count ? kConditionalBlocksPerSm * context.device.sm_count : INT64_MAX;
  launch(kernel<Segmentation, Reducer, decltype(shape)>,
         {min(tiling.blocks(), most_blocks), kThreads, shared_bytes}, context, segmentation, job, reducer,
         tiling, partials, context.faults);
}

}  // namespace mmops::cuda::reduce_vecs
