// The ways in which the row mover carries a row.
//
// A carrier turns a resolved move into a `Source` and a `Target`, which start `skipped` words into the row
// and have no `data` if there is nothing to read or write. It then moves word `i` of them in three steps,
// `fetch`, `value` and `put`, so that a thread's loads all start before it waits for the first.
#pragma once

#include "common/route.h"
#include "cuda/kernels/unaligned.cuh"

namespace mmops::cuda {

// Contiguous rows that are aligned to kBytes.
template <int kBytes, int kWordsPerThread_, bool kStreams>
struct Aligned {
  using Value = Word<kBytes>;
  using Loaded = Value;
  static constexpr int kWordsPerThread = kWordsPerThread_;

  struct Target {
    Value* data;
  };
  using Source = Target;

  int64_t row_bytes;

  int64_t words() const { return row_bytes / kBytes; }

  __device__ Target target(Row row, int64_t skipped) const {
    return {row ? reinterpret_cast<Value*>(row.data) + skipped : nullptr};
  }
  __device__ Source source(const Move& move, int64_t skipped) const {
    return target(move.to ? move.from : Row{}, skipped);
  }

  __device__ Loaded fetch(Source from, Target, int i) const { return load<Value, kStreams>(from.data + i); }
  __device__ Value value(Source, Target, int, Loaded loaded) const { return loaded; }
  __device__ void put(Target to, int i, Value word) const { store<kStreams>(to.data + i, word); }
};

// For a block that can prefetch its rows while it finds out where they go, and so needs fewer of them. On an
// H100 that takes a scatter of 2 KiB rows from 95% of copy speed to 97%.
struct Foreseen : Aligned<kWordBytes, 2, false> {};

// Strided rows, whose runs are aligned to kBytes.
template <int kBytes>
struct Strided {
  using Value = Word<kBytes>;
  using Loaded = Value;
  static constexpr int kWordsPerThread = kBytes == kWordBytes ? 4 : 8;

  // Most have evenly spaced words, and need no walk along their axes.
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

  int64_t words() const { return row_bytes / kBytes; }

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
  __device__ void put(Target to, int i, Value word) const { store(to.at(i), word); }
};

// Contiguous rows of at least a word, at any alignment. See Note [Straddling loads].
struct Realigned {
  using Value = uint4;
  using Loaded = Straddle;
  static constexpr int kWordsPerThread = 4;

  // Bytes [begin, end) from `data` are the row, in a target. In a source they may be overhung.
  struct alignas(16) Target {
    char* data;
    int begin, end;

    __device__ static Target of(char* data, Bounds bounds) {
      const auto near = [](int64_t byte) {
        return int(greater<int64_t>(lesser<int64_t>(byte, 1 << 30), -(1 << 30)));
      };
      return {data, near(bounds.begin - data), near(bounds.end - data)};
    }
    __device__ bool reaches(int i) const { return i * kWordBytes < end; }
    __device__ Part part(int i) const { return Part::between(begin - i * kWordBytes, end - i * kWordBytes); }
  };
  using Source = Target;

  int64_t row_bytes;

  int64_t words() const { return ceil_div(row_bytes + kWordBytes - 1, kWordBytes); }

  __device__ Target target(Row row, int64_t skipped) const {
    if (!row) return {};
    return Target::of(row.data - misalignment(row.data) + skipped * kWordBytes,
                      {row.data, row.data + row_bytes});
  }
  __device__ Source source(const Move& move, int64_t skipped) const {
    if (!move.from || !move.to) return {};
    return Source::of(move.from.data - misalignment(move.to.data) + skipped * kWordBytes,
                      whole_words(move.from.tensor));
  }

  __device__ static Unaligned word_of(Source from, Target to, int i) {
    const Part part = to.part(i);
    const int byte = i * kWordBytes;
    return {from.data + byte, part, from.begin <= byte + part.begin && byte + part.end <= from.end};
  }

  __device__ Loaded fetch(Source from, Target to, int i) const {
    return to.reaches(i) ? word_of(from, to, i).start() : Loaded{};
  }
  __device__ Value value(Source from, Target to, int i, const Loaded& loaded) const {
    return word_of(from, to, i).finish(loaded);
  }
  __device__ void put(Target to, int i, Value word) const {
    if (to.reaches(i)) store_part(to.data + i * kWordBytes, word, to.part(i));
  }
};

}  // namespace mmops::cuda
