// The ways in which the row mover reads and writes a row, one for each kind of layout.
//
// An accessor turns a resolved move into a `Source` and a `Target`, which start `skipped` vectors into the
// row and have no `data` if there is nothing to read or write. It then moves vector `i` of them in three
// steps, `fetch`, `value` and `put`, so that a thread's loads all start before it waits for the first.
#pragma once

#include "common/move/move_rows.h"
#include "cuda/primitives/unaligned.cuh"

namespace mmops::cuda::move_rows {

// Contiguous rows that are aligned to kBytes.
template <int kBytes, int kVecsPerThread_, bool kStreams>
struct AlignedAccessor {
  using Value = RawVec<kBytes>;
  using Loaded = Value;
  static constexpr int kVecsPerThread = kVecsPerThread_;

  struct Target {
    Value* data;
  };
  using Source = Target;

  int64_t row_bytes;

  int64_t vecs() const { return row_bytes / kBytes; }

  __device__ Target target(Row row, int64_t skipped) const {
    return {row ? reinterpret_cast<Value*>(row.data) + skipped : nullptr};
  }
  __device__ Source source(const Move& move, int64_t skipped) const {
    return target(move.to ? move.from : Row{}, skipped);
  }

  __device__ Loaded fetch(Source from, Target, int i) const { return load<Value, kStreams>(from.data + i); }
  __device__ Value value(Source, Target, int, Loaded loaded) const { return loaded; }
  __device__ void put(Target to, int i, Value vec) const { store<kStreams>(to.data + i, vec); }
};

// The same, with fewer loads in flight: the source is prefetched into L2 while the targets are looked up.
struct PrefetchedAccessor : AlignedAccessor<kVecBytes, 2, false> {};

// The same, for a source whose rows are read several times, and so should stay cached while the target
// streams.
struct RereadAccessor : AlignedAccessor<kVecBytes, 4, true> {
  __device__ Loaded fetch(Source from, Target, int i) const { return load<Value>(from.data + i); }
};

// Strided rows, whose runs are aligned to kBytes.
template <int kBytes>
struct StridedAccessor {
  using Value = RawVec<kBytes>;
  using Loaded = Value;
  static constexpr int kVecsPerThread = kBytes == kVecBytes ? 4 : 8;

  // In most rows the vectors are evenly spaced, `step` apart. The others need a walk along their axes.
  struct Target {
    char* data;
    const Axes* axes;
    union {
      int64_t skipped;  // with axes
      int64_t step;     // without
    };

    __device__ char* at(int i) const { return data + (axes ? axes->walk((skipped + i) * kBytes) : i * step); }
  };
  using Source = Target;

  int64_t row_bytes;

  int64_t vecs() const { return row_bytes / kBytes; }

  __device__ Target target(Row row, int64_t skipped) const {
    if (!row) return {};
    const Axes& axes = *row.axes;
    if (axes.rank > 2 || (axes.rank == 2 && axes.size[0] > kBytes)) return {row.data, &axes, skipped};
    const int64_t step = axes.rank == 2 ? axes.stride[1] : kBytes;
    return {row.data + skipped * step, nullptr, step};
  }
  __device__ Source source(const Move& move, int64_t skipped) const {
    return target(move.to ? move.from : Row{}, skipped);
  }

  __device__ Loaded fetch(Source from, Target, int i) const { return load<Value>(from.at(i)); }
  __device__ Value value(Source, Target, int, Loaded loaded) const { return loaded; }
  __device__ void put(Target to, int i, Value vec) const { store(to.at(i), vec); }
};

// Contiguous rows of at least a vector, at any alignment. See Note [Straddling loads].
struct ShiftedAccessor {
  using Value = uint4;
  using Loaded = Straddle;
  static constexpr int kVecsPerThread = 4;

  // In a target, bytes [begin, end) from `data` are the row. In a source, they are what is safe to load.
  struct alignas(16) Target {
    char* data;
    int begin, end;

    __device__ static Target of(char* data, Bounds bounds) {
      const auto near = [](int64_t byte) {
        return int(max<int64_t>(min<int64_t>(byte, 1 << 30), -(1 << 30)));
      };
      return {data, near(bounds.begin - data), near(bounds.end - data)};
    }
    __device__ bool reaches(int i) const { return i * kVecBytes < end; }
    __device__ Part part(int i) const { return Part::between(begin - i * kVecBytes, end - i * kVecBytes); }
  };
  using Source = Target;

  int64_t row_bytes;

  int64_t vecs() const { return ceil_div(row_bytes + kVecBytes - 1, kVecBytes); }

  __device__ Target target(Row row, int64_t skipped) const {
    if (!row) return {};
    return Target::of(row.data - misalignment(row.data) + skipped * kVecBytes,
                      {row.data, row.data + row_bytes});
  }
  __device__ Source source(const Move& move, int64_t skipped) const {
    if (!move.from || !move.to) return {};
    return Source::of(move.from.data - misalignment(move.to.data) + skipped * kVecBytes,
                      whole_vecs(move.from.tensor));
  }

  __device__ static Unaligned vec_of(Source from, Target to, int i) {
    const Part part = to.part(i);
    const int byte = i * kVecBytes;
    return {from.data + byte, part, from.begin <= byte + part.begin && byte + part.end <= from.end};
  }

  __device__ Loaded fetch(Source from, Target to, int i) const {
    return to.reaches(i) ? vec_of(from, to, i).start() : Loaded{};
  }
  __device__ Value value(Source from, Target to, int i, const Loaded& loaded) const {
    return vec_of(from, to, i).finish(loaded);
  }
  __device__ void put(Target to, int i, Value vec) const {
    if (to.reaches(i)) store_part(to.data + i * kVecBytes, vec, to.part(i));
  }
};

}  // namespace mmops::cuda::move_rows
