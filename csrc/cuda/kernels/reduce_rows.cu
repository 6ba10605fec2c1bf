// The row reducer. A team of threads spans a row, or a part of a wide one, and walks one segment or one
// piece of a long segment with several rows in flight. See Note [Long segments].
#include <cub/block/block_reduce.cuh>

#include "cuda/kernels/engines.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pack.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kLeastChunk = 128;

// What a thread holds: kPacks accesses of kPackSize elements, from each of kRows rows.
template <int kPackSize_, int kPacks_, int kRows_>
struct Shape {
  static constexpr int kPackSize = kPackSize_, kPacks = kPacks_, kRows = kRows_;
};

// How threads map to columns and to tasks. Teams exchange nothing, so they may straddle warps.
struct Teams {
  Divisor lanes;
  int per_block;
  int64_t per_row;
  int64_t chunk_blocks, blocks;
  Divisor chunk_block_spacing;

  Teams(int64_t lanes_per_row, int64_t chunks, int64_t segments) {
    per_row = greater<int64_t>(ceil_div(lanes_per_row, kWarpSize), 1);
    lanes = per_row > 1 ? kWarpSize : greater<int64_t>(lanes_per_row, 1);
    per_block = kThreads / lanes.value();
    chunk_blocks = ceil_div(chunks * per_row, per_block);
    blocks = chunk_blocks + ceil_div(segments * per_row, per_block);
    // Chunks are spread over the first half of the grid. All at the start, their searches would leave DRAM
    // idle; near the end, the long ones would finish alone.
    chunk_block_spacing = greater<int64_t>(blocks / 2 / greater<int64_t>(chunk_blocks, 1), 1);
  }

  struct Place {
    bool is_chunk;
    int64_t task;  // a chunk or a segment; past the last for a spare thread
    int64_t part;  // of the row
    int lane;
  };

  __device__ Place place() const {
    const uint32_t turn = chunk_block_spacing.quotient(blockIdx.x);
    const bool is_chunk = turn < chunk_blocks && turn * chunk_block_spacing.value() == blockIdx.x;
    const int64_t block = is_chunk ? turn : blockIdx.x - lesser<int64_t>(turn + 1, chunk_blocks);
    const int member = lanes.quotient(threadIdx.x);
    const uint64_t team = block * per_block + member, task = per_row == 1 ? team : team / per_row;
    return {is_chunk, member < per_block ? int64_t(task) : INT64_MAX, int64_t(team - task * per_row),
            int(threadIdx.x - member * lanes.value())};
  }
};

// The columns of a partial result that one thread of the second pass adds up: at most a 32-byte sector.
template <class Acc>
struct alignas(lesser<size_t>(8 * sizeof(Acc), kWordBytes)) Strip {
  static constexpr int kColumns = lesser<int>(8, 32 / sizeof(Acc));
  Acc columns[kColumns];
};

// Scratch for long segments, stored strip by strip so that the second pass reads along the chunks.
template <class Acc>
struct Partials {
  Chunks chunks;
  int64_t columns;
  Strip<Acc>* strips;

  __host__ __device__ int64_t strips_per_row() const { return ceil_div(columns, Strip<Acc>::kColumns); }
  size_t bytes() const { return chunks.count * (strips_per_row() * sizeof(Strip<Acc>) + sizeof(Segment)); }

  __device__ Strip<Acc>& strip(int64_t index, int64_t chunk) const {
    return strips[index * chunks.count + chunk];
  }
  __device__ Acc& at(int64_t chunk, uint64_t column) const {
    return strip(column / Strip<Acc>::kColumns, chunk).columns[column % Strip<Acc>::kColumns];
  }
  __device__ Segment& ending(int64_t chunk) const {
    return reinterpret_cast<Segment*>(&strip(strips_per_row(), 0))[chunk];
  }
};

// One thread's columns of a reduction in progress.
template <class Reducer, class Shape>
struct Fragment {
  using T = typename Reducer::Element;
  using Acc = typename Reducer::Acc;
  using Elements = Pack<T, Shape::kPackSize>;

  const Reduction& job;
  Reducer reducer;
  int64_t first_byte;
  int step, packs;
  Acc sums[Shape::kPacks][Shape::kPackSize];

  __device__ Fragment(const Reduction& job, Reducer reducer, const Teams::Place& place, int lanes)
      : job(job),
        reducer(reducer),
        first_byte((place.part * Shape::kPacks * lanes + place.lane) * sizeof(Elements)),
        step(lanes * sizeof(Elements)),
        packs(0) {
#pragma unroll
    for (int p = 0; p < Shape::kPacks; ++p) {
      packs += byte(p) < job.row_bytes;
#pragma unroll
      for (Acc& sum : sums[p]) sum = reducer.identity();
    }
  }

  __device__ int64_t byte(int pack) const { return first_byte + pack * step; }

  template <class F>
  __device__ void for_each_pack(F f) const {
#pragma unroll
    for (int p = 0; p < Shape::kPacks; ++p)
      if (p < packs) f(p);
  }

  __device__ void fetch(const Rows& rows, int64_t row, Elements (&into)[Shape::kPacks]) const {
    for_each_pack([&](int p) { into[p] = Elements::load_from(rows[row].at(byte(p))); });
  }

  template <class Segmentation>
  __device__ void accumulate(const Segmentation& segmentation, int64_t m, int64_t target, Span span,
                             const Faults& faults) {
    int64_t offsets[Shape::kPacks];
    for_each_pack([&](int p) { offsets[p] = job.rows.inner.offset(byte(p)); });
    Elements own[Shape::kPacks];
    if constexpr (Reducer::kComparesRows) fetch(job.own, target, own);

    int64_t stray = 0;
    bool has_stray = false;
    for (int64_t entry = span.begin; entry < span.end; entry += Shape::kRows) {
      // Past the end, the last entry is read again: that is cheaper than a branch around each load.
      int64_t rows[Shape::kRows];
#pragma unroll
      for (int r = 0; r < Shape::kRows; ++r) rows[r] = segmentation.row(m, lesser(entry + r, span.end - 1));

      Elements values[Shape::kRows][Shape::kPacks], rivals[Shape::kRows][Shape::kPacks];
      bool live[Shape::kRows];
#pragma unroll
      for (int r = 0; r < Shape::kRows; ++r) {
        const bool exists = within(rows[r], job.rows.count);
        if (!exists && !(Segmentation::kNegativeIsPadding && rows[r] < 0)) has_stray = true, stray = rows[r];
        live[r] = exists && entry + r < span.end;
        if (!live[r]) continue;
        const char* row = job.rows[rows[r]].data;
        for_each_pack([&](int p) { values[r][p] = Elements::load_from(row + offsets[p]); });
        if constexpr (Reducer::kComparesRows) fetch(job.rivals, rows[r], rivals[r]);
      }

#pragma unroll
      for (int r = 0; r < Shape::kRows; ++r) {
        if (!live[r]) continue;
        const Acc weight = job.weights ? job.weights.template get<T>(entry + r) : Acc(1);
#pragma unroll
        for (int p = 0; p < Shape::kPacks; ++p)
#pragma unroll
          for (int i = 0; i < Shape::kPackSize; ++i) {
            Acc term = values[r][p][i];
            if constexpr (Reducer::kComparesRows)
              term = reducer.term(term, rivals[r][p][i], own[p][i]);
            else if (!kIsComplex<T> || job.weights)  // a complex 1 would turn infinities into NaN
              term = multiply(weight, term);
            sums[p][i] = reducer.merge(sums[p][i], term);
          }
      }
    }
    if (has_stray) faults.report(Segmentation::kRowFault, stray, job.rows.count);
  }
};

template <class Segmentation, class Reducer, class Shape>
__global__ void __launch_bounds__(kThreads)
    reduce_kernel(const __grid_constant__ Segmentation segmentation, const __grid_constant__ Reduction job,
                  Reducer reducer, Teams teams, Partials<typename Reducer::Acc> partials, Faults faults) {
  using Columns = Fragment<Reducer, Shape>;
  using Elements = typename Columns::Elements;
  const Teams::Place place = teams.place();

  await_stream();

  Chunks::Piece piece;
  if (place.task >= (place.is_chunk ? partials.chunks.count : segmentation.segments)) return;
  if (place.is_chunk) {
    piece = partials.chunks.piece(segmentation, place.task, faults);
    if (place.part == 0 && place.lane == 0) partials.ending(place.task) = piece.ending();
  } else {
    const Segment segment = segmentation.segment(place.task, faults);
    if (segment.span.size() <= partials.chunks.length) piece = {place.task, segment, segment.span};
  }
  const int64_t target = piece.segment.target;
  if (target < 0) return;

  Columns columns(job, reducer, place, teams.lanes.value());
  Elements base[Shape::kPacks] = {};
  if (job.base && !place.is_chunk) columns.fetch(job.base, target, base);
  columns.accumulate(segmentation, piece.owner, target, piece.span, faults);

  columns.for_each_pack([&](int p) {
    if (place.is_chunk) {
#pragma unroll
      for (int i = 0; i < Shape::kPackSize; ++i)
        partials.at(place.task, columns.byte(p) / sizeof(typename Columns::T) + i) = columns.sums[p][i];
    } else {
      Elements::of([&](int i) {
        return reducer.finish(columns.sums[p][i], base[p][i], piece.span.size());
      }).store_to(job.out[target].at(columns.byte(p)));
    }
  });
}

constexpr int kFinishThreads = 256;
// A thread adds up this many partial results by itself. For more, its whole block helps.
constexpr int kMostSerialPartials = 32;

// The second pass. A thread takes one strip of the long segment that ends in its chunk, if any does.
template <class Reducer>
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ Reduction job, Reducer reducer,
                  Partials<typename Reducer::Acc> partials, Divisor blocks_per_strip) {
  using T = typename Reducer::Element;
  using Sums = Strip<typename Reducer::Acc>;
  using BlockReduce = cub::BlockReduce<Sums, kFinishThreads>;
  __shared__ typename BlockReduce::TempStorage scratch;
  __shared__ int64_t crowded[kFinishThreads / kMostSerialPartials + 1];
  __shared__ int crowded_count;

  const uint32_t strip = blocks_per_strip.quotient(blockIdx.x);
  const int64_t chunk = int64_t(blockIdx.x - strip * blocks_per_strip.value()) * kFinishThreads + threadIdx.x;
  const int64_t first_column = int64_t(strip) * Sums::kColumns;
  const int width = lesser<int64_t>(partials.columns - first_column, Sums::kColumns);

  const auto merge = [&](Sums a, const Sums& b) {
#pragma unroll
    for (int i = 0; i < Sums::kColumns; ++i) a.columns[i] = reducer.merge(a.columns[i], b.columns[i]);
    return a;
  };
  const auto gather = [&](Span chunks, int step) {
    Sums sums;
#pragma unroll
    for (auto& sum : sums.columns) sum = reducer.identity();
#pragma unroll 4
    for (int64_t c = chunks.begin; c < chunks.end; c += step) sums = merge(sums, partials.strip(strip, c));
    return sums;
  };
  const auto finish = [&](const Segment& segment, const Sums& sums) {
    T base[Sums::kColumns] = {};
#pragma unroll
    for (int i = 0; i < Sums::kColumns; ++i)
      if (i < width && job.base)
        base[i] = load<T>(job.base[segment.target].at((first_column + i) * sizeof(T)));
#pragma unroll
    for (int i = 0; i < Sums::kColumns; ++i)
      if (i < width)
        store(job.out[segment.target].at((first_column + i) * sizeof(T)),
              T(reducer.finish(sums.columns[i], base[i], segment.span.size())));
  };

  if (threadIdx.x == 0) crowded_count = 0;
  __syncthreads();
  await_stream();
  const Segment mine = chunk < partials.chunks.count ? partials.ending(chunk) : Segment{};
  if (mine.target >= 0) {
    const Span chunks = partials.chunks.of_segment(mine.span);
    if (chunks.size() <= kMostSerialPartials)
      finish(mine, gather(chunks, 1));
    else if (const int place = atomicAdd(&crowded_count, 1); place < std::extent_v<decltype(crowded)>)
      crowded[place] = chunk;  // only faulty offsets, which overlap, can overfill the list
  }
  __syncthreads();

  for (int i = 0; i < lesser<int>(crowded_count, std::extent_v<decltype(crowded)>); ++i) {
    const Segment segment = partials.ending(crowded[i]);
    const Span chunks = partials.chunks.of_segment(segment.span);
    const Sums sums =
        BlockReduce(scratch).Reduce(gather({chunks.begin + threadIdx.x, chunks.end}, kFinishThreads), merge);
    if (threadIdx.x == 0) finish(segment, sums);
    __syncthreads();
  }
}

template <class T, class Segmentation>
Partials<Accumulator<T>> partials_for(const Segmentation& segmentation, const Reduction& job, void* scratch) {
  return {Chunks::of(segmentation, job, kLeastChunk), job.row_bytes / int64_t(sizeof(T)),
          static_cast<Strip<Accumulator<T>>*>(scratch)};
}

template <class Reducer, class Segmentation>
cudaError_t reduce(const Segmentation& segmentation, const Reduction& job, Reducer reducer, void* scratch,
                   const Context& context) {
  using T = typename Reducer::Element;
  const auto partials = partials_for<T>(segmentation, job, scratch);

  const auto first_pass = [&](auto shape) {
    using S = decltype(shape);
    const Teams teams(ceil_div(partials.columns, S::kPackSize * S::kPacks), partials.chunks.count,
                      segmentation.segments);
    return launch(reduce_kernel<Segmentation, Reducer, S>, {teams.blocks, kThreads}, context.stream,
                  segmentation, job, reducer, teams, partials, context.faults);
  };
  const cudaError_t error = [&] {
    if constexpr (kIsTuned<T>) {
      constexpr int kPackSize = kWordBytes / sizeof(T);
      if (job.access().width() == kWordBytes) {
        // Wide rows often have only one or two terms, so their loads in flight come from the same row.
        if constexpr (std::is_same_v<Reducer, Sum<T>>)
          if (job.row_bytes >= 2 * kWarpSize * kWordBytes) return first_pass(Shape<kPackSize, 2, 4>{});
        return first_pass(Shape<kPackSize, 1, Reducer::kComparesRows ? 2 : 4>{});
      }
      if (partials.columns > 1) return first_pass(Shape<1, 4, Reducer::kComparesRows ? 2 : 4>{});
    }
    return first_pass(Shape<1, 1, 4>{});
  }();
  if (error != cudaSuccess) return error;

  const int64_t blocks_per_strip = ceil_div(partials.chunks.count, kFinishThreads);
  return launch(finish_kernel<Reducer>, {blocks_per_strip * partials.strips_per_row(), kFinishThreads},
                context.stream, job, reducer, partials, Divisor(greater<int64_t>(blocks_per_strip, 1)));
}

}  // namespace

size_t reduce_rows_scratch_bytes(const Segmentation& any, const Reduction& job) {
  return visit_dtype(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    return std::visit([&](const auto& segmentation) { return partials_for<T>(segmentation, job, nullptr); },
                      any)
        .bytes();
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
