// Merging the results of one part of the pairs into those of the others. See Note [Attention in parts].
#pragma once

#include <cmath>

#include "common/base/context.h"
#include "common/base/scalars.h"

namespace mmops {

// `total` and `part` are contiguous, aligned [rows, heads, width]. Only selected rows of `part` are read.
// With log-sum-exps, a head becomes the mean of the two that those weigh. Without, as for gradients, it
// becomes their sum.
struct MergeRows {
  static constexpr int kPiece = 8;  // elements that move together, and divide the width

  struct LogSumExps {
    char* data;
    int64_t row_stride, head_stride;  // in elements

    template <class Real>
    MMOPS_HOST_DEVICE Real& at(int64_t row, int64_t head) const {
      return reinterpret_cast<Real*>(data)[row * row_stride + head * head_stride];
    }
  };

  Dtype dtype;
  int64_t rows, width;
  WideDivmod heads;
  const int32_t* selection;
  char *total, *part;
  LogSumExps total_lse, part_lse;

  int64_t steps() const { return rows * heads.divisor(); }
};

// Its step, for one head of one row.
template <class T>
struct MergeHead : MergeRows {
  using Real = Accumulator<T>;
  struct alignas(kVecBytes) Piece {
    T elements[kPiece];
  };

  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults&) const {
    const int64_t row = heads.div(i), head = i - row * heads.divisor();
    if (selection[row] < 0) return;
    Real old_share = 1, new_share = 1;
    if (total_lse.data) {
      const Real old_lse = total_lse.at<Real>(row, head), new_lse = part_lse.at<Real>(row, head);
      const Real larger = max(old_lse, new_lse), old_mass = std::exp(old_lse - larger),
                 new_mass = std::exp(new_lse - larger), mass = old_mass + new_mass;
      old_share = old_mass / mass, new_share = new_mass / mass;
      total_lse.at<Real>(row, head) = larger + std::log(mass);
    }
    for (int64_t p = i * (width / kPiece); p < (i + 1) * (width / kPiece); ++p) {
      Piece merged = reinterpret_cast<Piece*>(total)[p];
      const Piece added = reinterpret_cast<Piece*>(part)[p];
      for (int e = 0; e < kPiece; ++e)
        merged.elements[e] = T(old_share * Real(merged.elements[e]) + new_share * Real(added.elements[e]));
      reinterpret_cast<Piece*>(total)[p] = merged;
    }
  }
};

namespace cpu {
void run(const MergeRows& job, const Context& context);
}
namespace cuda {
void run(const MergeRows& job, const Context& context);
}

}  // namespace mmops
