// The ways in which a thread of the row reducer reads and writes its vector of each contiguous row.
//
// A block works on one part of the columns, and addresses count from the start of that part. An accessor is
// made from the `Window` of bytes that there are to reduce, the thread's column of vectors within the part,
// and the row that it will write, if any. The thread is idle if its first `byte` is past the window.
#pragma once

#include "common/reduce/reduce_rows.h"
#include "cuda/primitives/unaligned.cuh"

namespace mmops::cuda::reduce_vecs {

// The bytes of a row, counted from the block's part. Ends that lie outside the part may be clamped.
struct Window {
  int begin, end;
};

// A row to add: first its number, then its address, which is null if it adds nothing.
union Term {
  int64_t number;
  const char* address;
};

template <bool kStreams>
struct AlignedAccessor {
  static constexpr bool kIsAligned = true;

  int byte;

  __device__ AlignedAccessor(Window, int index, const char*) : byte(index * kVecBytes) {}

  __device__ static Term term(Bounds, const char* row, int64_t, int64_t part) {
    return {reinterpret_cast<int64_t>(row + part)};
  }

  __device__ bool holds(int) const { return true; }
  __device__ void prefetch(Term) const {}  // it has enough loads in flight
  __device__ uint4 read(const Rows&, const char* row) const { return load<uint4>(row + byte); }
  __device__ void write(char* row, uint4 vec) const { store<true>(row + byte, vec); }

  // Calls `f(r, vector)` for each of the first `count` terms that has a row, up to kRows of them.
  template <int kRows, class F>
  __device__ void for_each(const Term* terms, int count, F f) const {
    uint4 vecs[kRows] = {};
    bool is_live[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const char* row = r < count ? terms[r].address : nullptr;
      is_live[r] = row != nullptr;
      if (is_live[r]) vecs[r] = load<uint4, kStreams>(row + byte);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      if (is_live[r]) f(r, vecs[r]);
  }
};

// For rows of at least a vector, at any alignment. See Note [Straddling loads].
//
// It is bound by its instruction count. So rows are checked against their tensor's ends once, as terms, and a
// batch of ordinary ones is read with no test at all.
template <class T>
struct ShiftedAccessor {
  static constexpr bool kIsAligned = false;
  static constexpr int64_t kAtEnd = INT64_MIN;  // a bit that no address has

  int byte;
  Part part;
  bool is_inside;  // far enough from both ends of a row to overhang neither

  __device__ ShiftedAccessor(Window window, int index, const char* out)
      : byte(index * kVecBytes - misalignment(out)),
        part(Part::between(window.begin - byte, window.end - byte)),
        is_inside(window.begin <= byte - kVecBytes && byte + 2 * kVecBytes <= window.end) {}

  __device__ static Term term(Bounds tensor, const char* row, int64_t row_bytes, int64_t part) {
    const Bounds vecs = whole_vecs(tensor);
    const bool at_end = row < vecs.begin || row + row_bytes > vecs.end;
    return {reinterpret_cast<int64_t>(row + part) | (at_end ? kAtEnd : 0)};
  }

  __device__ bool holds(int i) const { return i < part.end; }
  // Neighbouring threads each ask for one row of the next batch.
  __device__ void prefetch(Term term) const {
    if (term.number > 0) prefetch_to_l2(term.address + byte + part.begin);
  }
  __device__ uint4 read(const Rows& rows, const char* row) const {
    const Unaligned vec = Unaligned::within(rows.bounds, row + byte, part);
    return vec.finish<sizeof(T)>(vec.start());
  }
  __device__ void write(char* row, uint4 vec) const { store_part<sizeof(T)>(row + byte, vec, part); }

  template <int kRows, class F>
  __device__ void for_each(const Term* terms, int count, F f) const {
    Term rows[kRows];
    bool are_ordinary = true;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows[r] = r < count ? terms[r] : Term{1};
      are_ordinary &= rows[r].number > 0;
    }
    if (!are_ordinary) {
      MMOPS_KEEP_LOOP
      for (int r = 0; r < kRows && r < count; ++r) {
        const Term term{terms[r].number & ~kAtEnd};
        if (!term.address) continue;
        const Unaligned vec{term.address + byte, part, is_inside || terms[r].number > 0};
        f(r, vec.finish<sizeof(T)>(vec.start()));
      }
      return;
    }

    Straddle vecs[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      if (r == 0 || r < count) vecs[r] = Straddle::around(rows[r].address + byte, part);
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      if (r == 0 || r < count) f(r, vecs[r].template from<sizeof(T)>(misalignment(rows[r].address + byte)));
  }
};

}  // namespace mmops::cuda::reduce_vecs
