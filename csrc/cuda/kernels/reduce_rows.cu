// The row reducer. A task is a short segment, or one piece of a long one: see Note [Long segments].
//
// A block works in three phases: a thread to a task, to find its entries; a thread to an entry, to find its
// row; and a thread to a pack of columns, to stream a task's rows. So every index is loaded and checked once,
// and the streaming loop, which sees only pointers in shared memory, keeps its registers for loads in flight.
#include <cub/block/block_scan.cuh>

#include "cuda/kernels/partials.cuh"

namespace mmops::cuda {
namespace {

// Phases wait for their slowest warp. On an H100, two warps a block gain 3 points of copy speed over four.
constexpr int kThreads = 64;
// The shortest power of two for which a float32 partial result is under 2% of its 16-bit rows.
constexpr int kChunk = 128;
constexpr int kMostTaskEntries = 2 * kChunk;
constexpr int kLookupsInFlight = 4;
constexpr int kLineBytes = 128;
constexpr int kMostTermBytes = 8 << 10;  // of a block's shared memory

// What a thread has in flight: kPacks accesses of kPackSize elements, from each of kRows rows. Its
// registers are capped at what those need: spills cost far more than occupancy gains.
template <int kPackSize_, int kPacks_, int kRows_, int kRegisters>
struct Shape {
  static constexpr int kPackSize = kPackSize_, kPacks = kPacks_, kRows = kRows_,
                       kBlocksPerSm = (64 << 10) / kRegisters / kThreads;
};

struct Task {
  char *out, *base, *own;  // no `out`: nothing to do
  int64_t owner, first_entry;
  int begin, end;  // among the entries of the block
};

// An entry's row: first its number, then its address, which is null if it adds nothing.
union Term {
  int64_t number;
  const char* address;
};

// A block takes some tasks, and one part of their columns, which is `lanes` threads wide.
struct Tiling {
  Divisor lanes, parts;
  int tasks, chunk_tasks;
  int capacity;  // the entries that shared memory holds
  int part_bytes;
  // With about one row to a task, a thread has too few loads to keep DRAM busy, and prefetching gains 6
  // points of copy speed on an H100. With more rows it loses 3 to 12.
  bool prefetches;
  int64_t chunk_tiles, tiles;
  Divisor chunk_tile_spacing;

  template <class Segmentation>
  Tiling(const Segmentation& segmentation, int64_t chunks, int64_t row_bytes, int lane_bytes,
         int term_bytes) {
    const int64_t row_lanes = ceil_div(row_bytes, lane_bytes);
    constexpr int kMostLanes = 64, kLineLanes = 8;
    parts = greater<int64_t>(ceil_div(row_lanes, kMostLanes), 1);
    lanes = parts.value() == 1 ? greater<int64_t>(row_lanes, 1)
                               : ceil_div(row_lanes, parts.value() * int64_t(kLineLanes)) * kLineLanes;
    // Finding the rows takes two trips to memory. Tasks with few rows share those with more of their kind.
    const int rounds = segmentation.entries < 4 * segmentation.segments ? 4 : 2;
    chunk_tasks = greater<int>(kThreads / lanes.value(), 1);
    tasks = lesser<int>(greater<int>(rounds * kThreads / lanes.value(), 1), kThreads);
    const int64_t task_entries = lesser<int64_t>(segmentation.longest(), kMostTaskEntries);
    capacity = greater<int>(lesser<int64_t>(tasks * task_entries, kMostTermBytes / term_bytes), 1);
    part_bytes = lanes.value() * lane_bytes;
    prefetches = part_bytes >= kLineBytes && segmentation.entries <= segmentation.segments;

    chunk_tiles = ceil_div(chunks, chunk_tasks);
    tiles = chunk_tiles + ceil_div(segmentation.segments, tasks);
    // Chunks are spread over the first half of the grid. All at the start, their searches would leave DRAM
    // idle; near the end, the long ones would finish alone.
    chunk_tile_spacing = greater<int64_t>(tiles / 2 / greater<int64_t>(chunk_tiles, 1), 1);
  }

  struct Tile {
    bool of_chunks;
    int64_t first_task;
    int tasks, part;
  };

  __device__ Tile tile() const {
    const uint32_t index = parts.quotient(blockIdx.x), turn = chunk_tile_spacing.quotient(index);
    const int part = blockIdx.x - index * parts.value();
    if (turn < chunk_tiles && turn * chunk_tile_spacing.value() == index)
      return {true, int64_t(turn) * chunk_tasks, chunk_tasks, part};
    return {false, (index - lesser<int64_t>(turn + 1, chunk_tiles)) * tasks, tasks, part};
  }
};

// One block's work, phase by phase.
template <class Reducer, class Shape>
struct Block {
  using T = typename Reducer::Element;
  using Acc = typename Reducer::Acc;
  using Elements = Pack<T, Shape::kPackSize>;
  using Extra =
      std::conditional_t<Reducer::kComparesRows, char*, Acc>;  // an entry's rival row, or its weight

  const Reduction& job;
  Reducer reducer;
  const Tiling& tiling;
  const Partials<Acc>& partials;
  Tiling::Tile tile;
  Task* tasks;
  Term* rows;
  Extra* extras;

  __host__ __device__ static bool has_extras(const Reduction& job) {
    return Reducer::kComparesRows || job.weights;
  }

  template <class Segmentation>
  __device__ Task find_task(const Segmentation& segmentation, int64_t id, const Faults& faults) const {
    Chunks::Piece piece;
    if (tile.of_chunks && id < partials.chunks.count) {
      piece = partials.chunks.piece(segmentation, id, faults);
      if (tile.part == 0) partials.ending(id) = piece.ending();
    } else if (!tile.of_chunks && id < segmentation.segments) {
      const Segment segment = segmentation.segment(id, faults);
      if (segment.span.size() <= kChunk) piece = {id, segment, segment.span};
    }
    const int64_t target = piece.segment.target;
    if (target < 0) return {};
    return {job.out[target].data,
            job.base && !tile.of_chunks ? job.base[target].data : nullptr,
            Reducer::kComparesRows ? job.own[target].data : nullptr,
            piece.owner,
            piece.span.begin,
            0,
            int(piece.span.size())};
  }

  // Starts this block's part of a row on its way to L2, which takes no registers.
  __device__ void prefetch(const char* row) const {
    if constexpr (Shape::kPackSize > 1) {
      const int64_t first = int64_t(tile.part) * tiling.part_bytes;
      const int bytes = lesser<int64_t>(tiling.part_bytes, partials.columns.size() * sizeof(T) - first);
      const char* address = row + partials.columns.begin * sizeof(T) + first;
      MMOPS_KEEP_LOOP
      for (int byte = 0; byte < bytes; byte += kLineBytes) prefetch_to_l2(address + byte);
    }
  }

  // Fills `rows` and `extras` for tasks [first, last), each of which gets an equal share of the threads.
  template <class Segmentation>
  __device__ void find_rows(const Segmentation& segmentation, int first, int last,
                            const Faults& faults) const {
    const int share_log2 = __clz(last - first - 1) - __clz(kThreads - 1), share = 1 << share_log2;
    const int id = first + (threadIdx.x >> share_log2);
    if (id >= last) return;
    const Task& task = tasks[id];
    const int size = task.end - task.begin, begin = task.begin - tasks[first].begin;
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
      const bool is_padding = Segmentation::kNegativeIsPadding && row < 0;
      const bool is_live = !is_padding && faults.check(Segmentation::kRowFault, row, job.rows.count);
      char* const address = is_live ? job.rows[row].data : nullptr;
      rows[begin + i].address = address;
      if (is_live && tiling.prefetches && !tile.of_chunks) prefetch(address);
      if constexpr (Reducer::kComparesRows)
        extras[begin + i] = is_live ? job.rivals[row].data : nullptr;
      else if (job.weights)
        extras[begin + i] = job.weights.template get<T>(task.first_entry + i);
    }
  }

  // Reduces one lane's columns of one task, whose entries are [begin, end) of `rows`.
  __device__ void stream(int task, int lane, int begin, int end) const {
    constexpr int kPacks = Shape::kPacks, kPackSize = Shape::kPackSize, kRows = Shape::kRows;
    const int lanes = tiling.lanes.value();
    const int64_t first_column = (int64_t(tile.part) * kPacks * lanes + lane) * kPackSize;
    const auto column = [&](int p) { return first_column + p * lanes * kPackSize; };
    const auto offset = [&](const Rows& of, int p) {
      const int64_t byte = (partials.columns.begin + column(p)) * sizeof(T);
      return kPackSize > 1 ? byte : of.inner.offset(byte);
    };
    const auto for_each_pack = [&](auto body) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p)
        if (p == 0 || column(p) < partials.columns.size()) body(p);
    };
    if (first_column >= partials.columns.size()) return;

    Elements own[kPacks];
    int64_t offsets[kPacks];
    for_each_pack([&](int p) {
      offsets[p] = offset(job.rows, p);
      if constexpr (Reducer::kComparesRows)
        own[p] = Elements::load_from(tasks[task].own + offset(job.own, p));
    });

    Acc sums[kPacks][kPackSize];
#pragma unroll
    for (int i = 0; i < kPacks * kPackSize; ++i) sums[i / kPackSize][i % kPackSize] = reducer.identity();
    MMOPS_KEEP_LOOP
    for (int entry = begin; entry < end; entry += kRows) {
      Elements values[kRows][kPacks] = {}, rivals[kRows][kPacks] = {};
      bool is_live[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const char* row = entry + r < end ? rows[entry + r].address : nullptr;
        is_live[r] = row != nullptr;
        for_each_pack([&](int p) {
          if (is_live[r]) values[r][p] = Elements::stream_from(row + offsets[p]);
          if constexpr (Reducer::kComparesRows)
            if (is_live[r]) rivals[r][p] = Elements::load_from(extras[entry + r] + offset(job.rivals, p));
        });
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (!is_live[r]) continue;
        Acc weight(1);
        if constexpr (!Reducer::kComparesRows)
          if (job.weights) weight = extras[entry + r];
#pragma unroll
        for (int p = 0; p < kPacks; ++p)
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) {
            Acc term = values[r][p][i];
            if constexpr (Reducer::kComparesRows)
              term = reducer.term(term, rivals[r][p][i], own[p][i]);
            else if (!kIsComplex<T> || job.weights)  // a complex 1 would turn infinities into NaN
              term = multiply(weight, term);
            sums[p][i] = reducer.merge(sums[p][i], term);
          }
      }
    }

    for_each_pack([&](int p) {
      if (tile.of_chunks) {
        Acc* partial = &partials.at(tile.first_task + task, column(p));
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) partial[i] = sums[p][i];
      } else {
        const Elements base =
            tasks[task].base ? Elements::load_from(tasks[task].base + offset(job.base, p)) : Elements{};
        const auto finished = [&](int i) { return reducer.finish(sums[p][i], base[i], end - begin); };
        Elements::of(finished).stream_to(tasks[task].out + offset(job.out, p));
      }
    });
  }
};

template <class Segmentation, class Reducer, class Shape>
__global__ void __launch_bounds__(kThreads, Shape::kBlocksPerSm)
    reduce_kernel(const __grid_constant__ Segmentation segmentation, const __grid_constant__ Reduction job,
                  Reducer reducer, const __grid_constant__ Tiling tiling,
                  const __grid_constant__ Partials<typename Reducer::Acc> partials, Faults faults) {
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
    // As many tasks as shared memory holds the entries of. The barrier also frees it from those before.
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

// If the partial results of all columns would take too much memory, the columns are reduced a slab at a time.
// These are the first slab's.
template <class T, class Segmentation>
Partials<Accumulator<T>> first_slab(const Segmentation& segmentation, const Reduction& job, void* scratch) {
  constexpr int64_t kLineColumns = kLineBytes / sizeof(T);
  const Chunks chunks = Chunks::of(segmentation, kChunk);
  const int64_t fit = job.scratch_budget() / greater<int64_t>(chunks.count * sizeof(Accumulator<T>), 1);
  const int64_t slab = chunks.count == 0 ? INT64_MAX : greater<int64_t>(fit / kLineColumns, 1) * kLineColumns;
  return {chunks,
          {0, lesser<int64_t>(job.row_bytes / sizeof(T), slab)},
          static_cast<Strip<Accumulator<T>>*>(scratch)};
}

template <class Reducer, class Segmentation>
cudaError_t reduce_slab(const Segmentation& segmentation, const Reduction& job, Reducer reducer,
                        const Partials<typename Reducer::Acc>& partials, const Context& context) {
  using T = typename Reducer::Element;
  const auto with = [&](auto shape) {
    using S = decltype(shape);
    using Work = Block<Reducer, S>;
    const int term_bytes = sizeof(Term) + Work::has_extras(job) * sizeof(typename Work::Extra);
    const Tiling tiling(segmentation, partials.chunks.count, partials.columns.size() * sizeof(T),
                        S::kPacks * sizeof(typename Work::Elements), term_bytes);
    const size_t shared_bytes = tiling.tasks * sizeof(Task) + tiling.capacity * term_bytes;
    return launch(reduce_kernel<Segmentation, Reducer, S>,
                  {tiling.tiles * tiling.parts.value(), kThreads, shared_bytes}, context.stream, segmentation,
                  job, reducer, tiling, partials, context.faults);
  };

  if constexpr (kIsTuned<T> && Segmentation::kIsTuned) {
    constexpr int kPackSize = kWordBytes / sizeof(T);
    using Packed = Shape<kPackSize, 1, Reducer::kComparesRows ? 2 : 6, 64>;
    using Scattered = Shape<1, 4, Reducer::kComparesRows ? 2 : 4, 80>;
    if (const Access access = job.access(); access.contiguous && access.width() == kWordBytes) {
      if constexpr (std::is_same_v<Segmentation, Choices>)
        if (segmentation.per_token <= 2) return with(Shape<kPackSize, 1, 2, 56>{});
      return with(Packed{});
    }
    if (partials.columns.size() > 1) return with(Scattered{});
  }
  return with(Shape<1, 1, 4, 64>{});
}

template <class Reducer, class Segmentation>
cudaError_t reduce(const Segmentation& segmentation, const Reduction& job, Reducer reducer, void* scratch,
                   const Context& context) {
  using T = typename Reducer::Element;
  const int64_t columns = job.row_bytes / sizeof(T);
  auto partials = first_slab<T>(segmentation, job, scratch);
  const int64_t slab = partials.columns.size();
  do {
    if (const auto error = reduce_slab(segmentation, job, reducer, partials, context)) return error;
    if (const auto error = finish_long_segments(job, reducer, partials, context.stream)) return error;
    partials.columns = {partials.columns.end, lesser(partials.columns.end + slab, columns)};
  } while (partials.columns.size() > 0);
  return cudaSuccess;
}

}  // namespace

size_t reduce_rows_scratch_bytes(const Segmentation& any, const Reduction& job) {
  return visit_dtype(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    return std::visit(
        [&](const auto& segmentation) { return first_slab<T>(segmentation, job, nullptr).bytes(); }, any);
  });
}

cudaError_t reduce_rows(const Segmentation& any, const Reduction& job, void* scratch,
                        const Context& context) {
  return std::visit(
      [&](const auto& segmentation) {
        return visit_dtype(job.dtype, [&](auto type) {
          using T = typename decltype(type)::type;
          return visit_reducer<T, std::decay_t<decltype(segmentation)>>(
              job.kind, [&](auto reducer) { return reduce(segmentation, job, reducer, scratch, context); });
        });
      },
      any);
}

}  // namespace mmops::cuda
