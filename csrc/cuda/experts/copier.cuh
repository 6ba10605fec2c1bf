// Filling panels with cp.async, which can gather. See Note [Panels].
#pragma once

#include "cuda/experts/panels.cuh"

namespace mmops::cuda::experts {

// Panel p of an operand starts at `begin + p * apart` along m or n, and that axis ends at `end`.
struct Window {
  int begin, apart, end;
};

// One of 128 threads that copy an operand's panels, stage after stage of one tile. Eight take a row, so a
// warp takes 16 rows of a panel. Each lane looks up one of its warp's rows, for two panels or for two stages.
template <bool kIsKMajor, int kPanels>
class PanelCopier {
 public:
  static_assert(!kIsKMajor || kPanels == 2);

  // It has a copier's first look-up, which a caller may start early.
  __device__ static int first_key(const Operand& operand, const Groups& groups, const Tile& tile, int first_k,
                                  Window window) {
    return kIsKMajor ? look_up(operand, groups, window, 0)
                     : look_up(operand, groups, {first_k, kStepDepth, tile.k.end}, tile.k.begin);
  }

  __device__ PanelCopier(const Operand& operand, const Groups& groups, const Tile& tile, int first_k,
                         Window window)
      : PanelCopier(operand, groups, tile, first_k, window,
                    first_key(operand, groups, tile, first_k, window)) {}

  __device__ PanelCopier(const Operand& operand, const Groups& groups, const Tile& tile, int first_k,
                         Window window, int key)
      : operand_(operand),
        groups_(groups),
        data_(operand.row(tile.group, 0)),
        window_(window),
        k_{first_k, tile.k.end},
        key_(key) {
    if constexpr (kIsKMajor) {
      own_row_ = row_of(key);
#pragma unroll
      for (int i = 0; i < 2 * kTurns; ++i) rows_[i] = shared_row(i);
    }
  }

  __device__ void copy_stage(uint32_t panels) {
    if (!kIsKMajor && half_ == 0) {
      own_row_ = row_of(key_);
      key_ = look_up(operand_, groups_, {k_.begin + 2 * kStepDepth, kStepDepth, k_.end}, 0);
    }
    const int thread = threadIdx.x % kThreads, vec = thread % kRowVecs;
    const int column = (kIsKMajor ? k_.begin : window_.begin) + vec * kVecSize;
    const uint32_t to = panels + swizzled(thread / kRowVecs, vec);
    const char* from = data_ + column * 2;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int depth_row = kIsKMajor ? 0 : shared_row(half_ * kTurns + turn);
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const int row = kIsKMajor ? rows_[p * kTurns + turn] : depth_row,
                  further = kIsKMajor ? 0 : p * window_.apart;
        copy_async(to + p * kPanelBytes + turn * kTurnRows * kLineBytes,
                   from + int64_t(row) * operand_.pitch + further * 2,
                   row >= 0 && column + further < operand_.columns);
      }
    }
    k_.begin += kStepDepth;
    half_ ^= 1;
  }

 private:
  static constexpr int kThreads = 128, kTurnRows = kThreads / kRowVecs, kTurns = kPanelSide / kTurnRows;
  static constexpr int kWarpTurnRows = kWarpSize / kRowVecs;

  // -1 for a row that is outside. Nothing waits for the load until `row_of`.
  __device__ static int look_up(const Operand& operand, const Groups& groups, Window rows, int least) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x % kThreads / kWarpSize,
              turn = lane / kWarpTurnRows;
    const int row = rows.begin + turn / kTurns * rows.apart + turn % kTurns * kTurnRows +
                    warp * kWarpTurnRows + lane % kWarpTurnRows;
    return row < least || row >= rows.end ? -1 : operand.is_gathered ? groups.source[row] : row;
  }

  __device__ int row_of(int key) const { return operand_.is_gathered ? groups_.token(key) : key; }

  __device__ int shared_row(int turn) const {
    return __shfl_sync(kFullWarp, own_row_, turn * kWarpTurnRows + threadIdx.x % kWarpSize / kRowVecs);
  }

  const Operand& operand_;
  const Groups& groups_;
  const char* data_;
  Window window_;
  Range k_;
  int key_, own_row_, half_ = 0;
  int rows_[2 * kTurns];  // if they last for the tile
};

}  // namespace mmops::cuda::experts
