// The row reducer for contiguous rows. A task is a short segment, or one piece of a long one: see
// Note [Long segments].
//
// A block works in three phases: a thread to a task, to find its entries; a thread to an entry, to find its
// row; and a thread to a word of columns, to stream a task's rows. So every index is loaded and checked once,
// and the streaming loop, which sees only pointers in shared memory, keeps its registers for loads in flight.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/kernels/lanes.cuh"
#include "cuda/kernels/reduce_tiling.cuh"

namespace mmops::cuda::reduce_words {

constexpr int kLookupsInFlight = 4;

// What a thread has in flight: a word from each of kRows rows. Its registers are capped at what those need:
// spills cost far more than occupancy gains.
template <class Lane_, int kRows_, int kRegisters>
struct Shape {
  using Lane = Lane_;
  static constexpr int kRows = kRows_, kBlocksPerSm = (64 << 10) / kRegisters / kThreads;
};

struct Task {
  char *out, *base, *own;  // the block's part of them. No `out`: nothing to do.
  int64_t owner, first_entry;
  int begin, end;  // among the terms of the block
};

// One block's work, phase by phase.
template <class Reducer, class Shape>
struct Block {
  using T = typename Reducer::Element;
  using Acc = typename Reducer::Acc;
  using Lane = typename Shape::Lane;
  static constexpr int kColumns = kWordBytes / sizeof(T);  // of a lane
  using Elements = Pack<T, kColumns>;
  // An entry's rival row, or its weight.
  using Extra = std::conditional_t<Reducer::kComparesRows, char*, Acc>;

  const Reduction& job;
  Reducer reducer;
  const Tiling& tiling;
  const Partials<Acc>& partials;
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
    return {tile.part == 0 ? 0 : -kWordBytes,
            int(lesser<int64_t>(partials.columns.end * sizeof(T) - part(), tiling.part_bytes))};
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
    if (!Lane::kIsAligned && bytes > 0) prefetch_to_l2(part + bytes - 1);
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
        rows[begin + size] = Lane::term(job.base.bounds, task.base - part(), job.row_bytes, part());
        if (job.weights) extras[begin + size] = 1;
      }
    }
    MMOPS_KEEP_LOOP
    for (int batch = threadIdx.x & (share - 1); batch < size; batch += kLookupsInFlight * share) {
      // Past the end the last entry is looked up again, which is cheaper than a branch around each load.
      const auto rank = [&](int j) { return lesser(batch + j * share, size - 1); };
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
      rows[begin + i] = address ? Lane::term(job.rows.bounds, address, job.row_bytes, part()) : Term{};
      if (address && tiling.prefetches && !tile.of_chunks) prefetch(address + part());
      if constexpr (Reducer::kComparesRows)
        extras[begin + i] = is_live ? part_of(job.rivals, row) : nullptr;
      else if (job.weights)
        extras[begin + i] = job.weights.template get<T>(task.first_entry + i);
    }
  }

  // Reduces one lane's columns of one task, whose terms are [begin, end) of `rows`.
  __device__ void stream(int task, int lane_index, int begin, int end) const {
    constexpr int kRows = Shape::kRows;
    const Lane lane(window(), lane_index, tile.of_chunks ? nullptr : tasks[task].out);
    if (lane.byte >= window().end) return;

    Elements own{};
    if constexpr (Reducer::kComparesRows) own = {lane.read(job.own, tasks[task].own)};
    // Bytes add up in whole registers, where a dot product picks one out, scales it and adds it.
    std::conditional_t<sizeof(T) == 1, uint32_t, Acc> sums[kColumns];
#pragma unroll
    for (auto& sum : sums) sum = reducer.identity();
    int unread = end - begin;
    MMOPS_KEEP_LOOP
    for (int entry = begin; entry < end; entry += kRows) {
      if (const int next = entry + kRows + lane_index % kRows; next < end) lane.prefetch(rows[next]);
      Elements rivals[kRows] = {};
      if constexpr (Reducer::kComparesRows) {
#pragma unroll
        for (int r = 0; r < kRows; ++r)
          if (entry + r < end && extras[entry + r]) rivals[r] = {lane.read(job.rivals, extras[entry + r])};
      }
      lane.template for_each<kRows>(rows + entry, end - entry, [&](int r, uint4 word) {
        --unread;
        const Elements value{word};
        Acc weight(1);
        if constexpr (!Reducer::kComparesRows)
          if (job.weights) weight = extras[entry + r];
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          if constexpr (Reducer::kComparesRows)
            sums[i] += reducer.term(value[i], rivals[r][i], own[i]);
          else if constexpr (sizeof(T) == 1)
            sums[i] = __dp4a(Pack<uint32_t, 4>{word}[i / 4], uint32_t(weight) << i % 4 * 8, sums[i]);
          else
            sums[i] = reducer.merge(sums[i], multiply(weight, value[i]));
        }
      });
    }
    if constexpr (std::is_same_v<Reducer, Extreme<T>>)  // a faulty entry reads as zero
      for (Acc& sum : sums) sum = unread > 0 ? reducer.merge(sum, 0) : sum;

    if (tile.of_chunks) {
      Acc* partial = &partials.at(tile.first_task + task,
                                  (int64_t(tile.part) * tiling.lanes.value() + lane_index) * kColumns);
#pragma unroll
      for (int i = 0; i < kColumns; ++i)
        if (lane.holds(i * sizeof(T))) partial[i] = sums[i];
    } else {
      const Elements base{!kAddsBase && tasks[task].base ? lane.read(job.base, tasks[task].base) : uint4{}};
      const auto summed = [&](int i) { return sums[i]; };
      const auto finished = [&](int i) { return reducer.finish(sums[i], base[i], end - begin); };
      // One test of the kind, rather than one for each column.
      const bool is_sum = kAddsBase && reducer.kind == ReduceKind::kSum;
      lane.write(tasks[task].out, is_sum ? Elements::of(summed).bits : Elements::of(finished).bits);
    }
  }
};

template <class Segmentation, class Reducer, class Shape>
__global__ void __launch_bounds__(kThreads, Shape::kBlocksPerSm)
    kernel(const __grid_constant__ Segmentation segmentation, const __grid_constant__ Reduction job,
           Reducer reducer, const __grid_constant__ Tiling tiling,
           const __grid_constant__ Partials<typename Reducer::Acc> partials, Faults faults) {
  if constexpr (Segmentation::kOnlySums) reducer.kind = ReduceKind::kSum;  // known, so the mean is left out
  using Work = Block<Reducer, Shape>;
  using BlockScan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ BlockScan::TempStorage scratch;
  extern __shared__ uint4 shared_memory[];
  Task* tasks = reinterpret_cast<Task*>(shared_memory);
  Term* rows = reinterpret_cast<Term*>(tasks + tiling.tasks);
  const Work work{
      job,           reducer, tiling, partials,
      tiling.tile(), tasks,   rows,   reinterpret_cast<typename Work::Extra*>(rows + tiling.capacity)};
  const int count = work.tile.tasks;

  await_stream();
  Task mine =
      threadIdx.x < count ? work.find_task(segmentation, work.tile.first_task + threadIdx.x, faults) : Task{};
  if (mine.base) work.prefetch(mine.base);
  BlockScan(scratch).ExclusiveSum(mine.end, mine.begin);
  mine.end += mine.begin;
  if (threadIdx.x < count) tasks[threadIdx.x] = mine;
  // Rows of no width have no address, but their indices are still checked.
  if (!__syncthreads_or(mine.out || mine.end > mine.begin)) return;

  for (int first = 0, last; first < count; first = last) {
    // As many tasks as shared memory holds the terms of. The barrier also frees it from those before.
    const int begin = tasks[first].begin;
    last = __syncthreads_count(threadIdx.x < count && tasks[threadIdx.x].end - begin <= tiling.capacity);
    work.find_rows(segmentation, first, last, faults);
    __syncthreads();
    const int lanes = tiling.lanes.value();
    MMOPS_KEEP_LOOP
    for (int item = first * lanes + threadIdx.x; item < last * lanes; item += kThreads) {
      const int task = tiling.lanes.quotient(item);
      if (tasks[task].out)
        work.stream(task, item - task * lanes, tasks[task].begin - begin, tasks[task].end - begin);
    }
  }
}

template <class Lane, int kRows, int kRegisters, class Segmentation, class Reducer>
cudaError_t run(Shape<Lane, kRows, kRegisters> shape, const Segmentation& segmentation, const Reduction& job,
                Reducer reducer, const Partials<typename Reducer::Acc>& partials, const Context& context) {
  using Work = Block<Reducer, decltype(shape)>;
  const int term_bytes = sizeof(Term) + Work::has_extras(job) * sizeof(typename Work::Extra);
  // A lane is a word of the output, whose rows may start anywhere in one.
  const int64_t bytes =
      partials.columns.size() * sizeof(typename Work::T) + kWordBytes - job.out.access().width();
  const Tiling tiling(segmentation, job, partials.chunks.count, ceil_div(bytes, kWordBytes), term_bytes,
                      Lane::kIsAligned);
  const size_t shared_bytes = tiling.tasks * sizeof(Task) + tiling.capacity * term_bytes;
  return launch(kernel<Segmentation, Reducer, decltype(shape)>,
                {tiling.tiles * tiling.parts.value(), kThreads, shared_bytes}, context.stream, segmentation,
                job, reducer, tiling, partials, context.faults);
}

}  // namespace mmops::cuda::reduce_words
