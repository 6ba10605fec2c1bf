// What becomes of a tile's sums.
#pragma once

#include "cuda/experts/panels.cuh"
#include "cuda/layers/arithmetic.cuh"

namespace mmops::cuda::experts {

// A thread's share of the rounded sums: a vector of each part, in each of some rows that are 4 apart.
template <class T, int kParts, int kRows>
struct Cells {
  using Elements = Vec<T, kVecSize>;

  int64_t first_row;  // of the result
  int rows_left, column, n;
  Elements parts[kParts][kRows];

  __device__ int64_t row(int i) const { return first_row + 4 * i; }
  __device__ bool has_row(int i) const { return 4 * i < rows_left; }
  __device__ bool has(int i) const { return has_row(i) && column < n; }

  // Their addresses in a contiguous matrix of kCount parts, as a function of (i, part).
  template <int kCount = 1, class Byte>
  __device__ auto in(Byte* matrix) const {
    const int64_t part_bytes = int64_t(n) * sizeof(T);
    Byte* first = made_once(matrix + (first_row * n * kCount + column) * sizeof(T));
    return [=](int i, int part = 0) { return first + (4 * i * kCount + part) * part_bytes; };
  }
};

template <class T, int kRows>
__device__ void finish(const GroupedGemm<StoreProduct>& job, const Cells<T, 1, kRows>& cells) {
  const auto out = cells.in(job.epilogue.out);
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    if (cells.has(i)) store(out(i), cells.parts[0][i].bits);
}

template <class T, int kRows>
__device__ void finish(const GroupedGemm<GateProduct>& job, const Cells<T, 2, kRows>& cells) {
  const GateProduct& epilogue = job.epilogue;
  const auto& [gates, ups] = cells.parts;
  if (epilogue.product) {
    const auto product = cells.template in<2>(epilogue.product);
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i)
      if (cells.has(i / 2)) store</*kStreams=*/true>(product(i / 2, i % 2), cells.parts[i % 2][i / 2].bits);
  }
  const auto out = cells.in(epilogue.gated);
  visit_epilogue(epilogue.activation, [&, &gates = gates, &ups = ups](auto kind) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const auto gated = [&](int e) {
        return activate<decltype(kind)::value, Math<T>>(gates[i][e]).value * ups[i][e];
      };
      if (cells.has(i)) store(out(i), Vec<T, kVecSize>::of(gated).bits);
    }
  });
}

// The whole warp calls it, and each 8 lanes have the same rows.
template <class T, int kRows>
__device__ void finish(const GroupedGemm<GateProductBackward>& job, const Cells<T, 1, kRows>& cells) {
  using Elements = Vec<T, kVecSize>;
  static_assert(GateProductBackward::kDotColumns == kPanelSide);
  const GateProductBackward& epilogue = job.epilogue;
  const auto product = cells.template in<2>(epilogue.product);
  const auto product_grad = cells.template in<2>(epilogue.product_grad);
  const auto gated_out = cells.in(epilogue.gated);
  Elements gates[kRows] = {}, ups[kRows] = {};
  int keys[kRows];
  float weights[kRows], divisors[kRows], dots[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    keys[i] = cells.has_row(i) ? job.groups.source[cells.row(i)] : -1;
    if (!cells.has(i)) continue;
    gates[i] = {load<uint4, /*kStreams=*/true>(product(i, 0))};
    ups[i] = {load<uint4, /*kStreams=*/true>(product(i, 1))};
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const bool is_known = within(keys[i], job.groups.rows);
    weights[i] = epilogue.weights && is_known ? epilogue.weights[keys[i]] : 1;
    divisors[i] = std::is_same_v<T, __half> && epilogue.divisors && is_known
                      ? epilogue.divisors[job.groups.token(keys[i])]
                      : 1;
  }

  visit_epilogue(epilogue.activation, [&](auto kind) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (!cells.has(i)) continue;
      float results[3][kVecSize];
#pragma unroll
      for (int e = 0; e < kVecSize; ++e) {
        const auto [value, slope] = activate<decltype(kind)::value, Math<T>>(gates[i][e]);
        const float grad = cells.parts[0][i][e] * divisors[i], gated = value * ups[i][e],
                    weighted = grad * weights[i];
        results[0][e] = weighted * ups[i][e] * slope;
        results[1][e] = weighted * value;
        results[2][e] = gated * weights[i];
        dots[i] += grad * gated;
      }
      const auto rounded = [&](int r) { return Elements::of([&](int e) { return results[r][e]; }).bits; };
      if (epilogue.product_grad) {
        store(product_grad(i, 0), rounded(0));
        store(product_grad(i, 1), rounded(1));
      }
      if (epilogue.gated) store(gated_out(i), rounded(2));
    }
  });

  if (!epilogue.dots) return;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    for (int step = 1; step < kRowVecs; step *= 2) dots[i] += __shfl_xor_sync(kFullWarp, dots[i], step);
    if (cells.has(i) && cells.column % kPanelSide == 0 && within(keys[i], job.groups.rows))
      epilogue.dots[keys[i] * ceil_div(cells.n, kPanelSide) + cells.column / kPanelSide] = dots[i];
  }
}

constexpr int kWarpRows = 16, kStagingBytes = 2 * kWarpRows * kLineBytes;

// A warp's 16 rows of a tile, rounded, on their way from the tensor cores' layout to the epilogue's. A caller
// can spread the steps among its next products: each takes 4 * kCellRows rows of one panel of each part. Two
// panels at a time are in shared memory. If there are four, the others wait in registers.
template <class T, class Epilogue, int kPanels, int kCellRows>
class Drain {
 public:
  __device__ Drain(const GroupedGemm<Epilogue>& job, char* staging) : job_(job), staging_(staging) {}

  // `row` is the first of the 16.
  __device__ void fill(const Sums (&sums)[kPanels * kRowVecs], const Tile& tile, int row) {
    stage(rounded<0>(sums));
    if constexpr (kPanels == 4) later_ = rounded<1>(sums);
    row_ = row + (job_.is_outer() ? int64_t(tile.group) * tile.m.end : 0);
    rows_left_ = tile.m.end - row;
    column_ = tile.n;
    // A vote, so that the compiler knows the steps to be the same in all lanes.
    step_ = __any_sync(kFullWarp, rows_left_ > 0) ? 0 : kSteps;
  }

  __device__ bool is_empty() const { return step_ == kSteps; }

  __device__ void step() {
    const int lane = threadIdx.x % kWarpSize, panel = step_ / kPanelSteps, vec = lane % kRowVecs;
    const int row = step_ % kPanelSteps * 4 * kCellRows + lane / kRowVecs;
    Cells<T, kParts, kCellRows> cells{row_ + row, rows_left_ - row,
                                      column_ + panel * kPanelSide + vec * kVecSize, job_.n};
#pragma unroll
    for (int i = 0; i < kParts * kCellRows; ++i) {
      const int part = i / kCellRows,
                staged = (kParts == 2 ? part : panel % 2) * kWarpRows + row + 4 * (i % kCellRows);
      cells.parts[part][i % kCellRows] = {*reinterpret_cast<const uint4*>(staging_ + swizzled(staged, vec))};
    }
    finish(job_, cells);
    if (++step_ == kSteps / 2 && kPanels == 4) stage(later_);
  }

  __device__ void flush() {
    MMOPS_KEEP_LOOP
    while (!is_empty()) step();
  }

 private:
  static_assert(kPanels == 2 || kPanels == 4);
  static constexpr int kParts = Epilogue::kParts, kPanelSteps = 4 / kCellRows;
  static constexpr unsigned kSteps = kPanels / kParts * kPanelSteps;

  struct TwoPanels {
    uint32_t pairs[2][kRowVecs][2];
  };

  template <int kHalf>
  __device__ static TwoPanels rounded(const Sums (&sums)[kPanels * kRowVecs]) {
    TwoPanels two;
#pragma unroll
    for (int i = 0; i < 2 * kRowVecs * 2; ++i) {
      const int p = i / 2 / kRowVecs, vec = i / 2 % kRowVecs,
                panel = kParts == 2 ? p * kPanels / 2 + kHalf : 2 * kHalf + p;
      two.pairs[p][vec][i % 2] =
          Vec<T, 2>::of([&](int e) { return sums[panel * kRowVecs + vec][i % 2 * 2 + e]; }).bits;
    }
    return two;
  }

  __device__ void stage(const TwoPanels& two) const {
    const int lane = threadIdx.x % kWarpSize;
    __syncwarp();
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      char* rows = staging_ + p * kWarpRows * kLineBytes;
      const auto& pairs = two.pairs[p];
#if __CUDA_ARCH__ >= 900
#pragma unroll
      for (int v = 0; v < kRowVecs; v += 2)
        store_matrices(shared_address(rows) + swizzled(lane % kWarpRows, v + lane / kWarpRows),
                       {pairs[v][0], pairs[v][1], pairs[v + 1][0], pairs[v + 1][1]});
#else
#pragma unroll
      for (int i = 0; i < 2 * kRowVecs; ++i)
        reinterpret_cast<uint32_t*>(rows + swizzled(lane / 4 + i % 2 * 8, i / 2))[lane % 4] =
            pairs[i / 2][i % 2];
#endif
    }
    __syncwarp();
  }

  const GroupedGemm<Epilogue>& job_;
  char* staging_;
  TwoPanels later_;
  int64_t row_;
  int rows_left_, column_;
  unsigned step_ = kSteps;
};

}  // namespace mmops::cuda::experts
