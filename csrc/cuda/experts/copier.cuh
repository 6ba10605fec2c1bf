// Filling panels with cp.async, which can gather. See Note [Panels] and Note [Addresses beside products].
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
      : operand_(operand), groups_(groups), apart_(window.apart), k_{first_k, tile.k.end}, key_(key) {
    const int column = (kIsKMajor ? 0 : window.begin) + threadIdx.x % kRowVecs * kVecSize;
    columns_left_ = operand.columns - column;
    first_row_ = made_once(operand.row(tile.group, 0) + column * 2);
    if constexpr (kIsKMajor) {
      own_row_ = row_of(key);
#pragma unroll
      for (int i = 0; i < 2 * kTurns; ++i) {
        const int row = shared_row(i);
        starts_[i] = start_of(row);
        lengths_[i] = row >= 0 ? columns_left_ : 0;
      }
    }
  }

  __device__ void copy_stage(uint32_t panels) {
    const int thread = threadIdx.x % kThreads;
    const uint32_t first = panels + swizzled(thread / kRowVecs, thread % kRowVecs);
    const auto to = [&](int panel, int turn) {
      return first + panel * kPanelBytes + turn * kTurnRows * kLineBytes;
    };
    if constexpr (kIsKMajor) {
#pragma unroll
      for (int i = 0; i < 2 * kTurns; ++i)
        copy_async(to(i / kTurns, i % kTurns), starts_[i] + unsigned(2 * k_.begin), k_.begin < lengths_[i]);
    } else {
      if (half_ == 0) {
        own_row_ = row_of(key_);
        key_ = look_up(operand_, groups_, {k_.begin + 2 * kStepDepth, kStepDepth, k_.end}, 0);
      }
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int row = shared_row(half_ * kTurns + turn);
        const char* from = start_of(row);
#pragma unroll
        for (int p = 0; p < kPanels; ++p)
          copy_async(to(p, turn), from + p * apart_ * 2, row >= 0 && p * apart_ < columns_left_);
      }
      half_ ^= 1;
    }
    k_.begin += kStepDepth;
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

  __device__ const char* start_of(int row) const {
    return made_once(first_row_ + int64_t(row) * operand_.pitch);
  }

  const Operand& operand_;
  const Groups& groups_;
  const char* first_row_;  // at this thread's first column
  int columns_left_, apart_;
  Range k_;
  int key_, own_row_, half_ = 0;
  // If k runs along the rows, they last for the tile.
  const char* starts_[2 * kTurns];
  int lengths_[2 * kTurns];
};

}  // namespace mmops::cuda::experts
