// Images and videos as grids of patches.
//
// A grid is (t, h, w): frames, and the height and width of each in patches. The vision tower later merges
// each square of `merge` by `merge` patches into a *cell*, which becomes one token, so patches are numbered
// frame by frame, cell by cell, and row by row within a cell. A *window* is a square of cells.
#pragma once

#include "common/base/faults.h"
#include "common/base/operands.h"

namespace mmops {

// Running totals over the grids: an entry of an exclusive scan.
struct GridTotals {
  int64_t frames, cells, windows;
};

struct CellGrid {
  int64_t frames, height, width;  // in cells

  MMOPS_HOST_DEVICE int64_t area() const { return height * width; }
};

struct Grids {
  static constexpr int64_t kMaxSide = 65'535;

  Indices sizes;  // [count, 3]
  int64_t count;
  // The side of a cell in patches, the side of a window in cells, and how many frames merge into one.
  int64_t merge, window, merged_frames;
  GridTotals* starts;  // [count + 1], which `SumGrids` writes

  // A faulty grid is empty.
  MMOPS_HOST_DEVICE CellGrid operator[](int64_t g) const {
    const int64_t t = sizes[3 * g], h = sizes[3 * g + 1], w = sizes[3 * g + 2];
    const bool is_valid = within(t - 1, kMaxSide) && within(h - 1, kMaxSide) && within(w - 1, kMaxSide) &&
                          h % merge == 0 && w % merge == 0 && t >= merged_frames;
    return is_valid ? CellGrid{t / merged_frames, h / merge, w / merge} : CellGrid{};
  }

  MMOPS_HOST_DEVICE int64_t windows_in(const CellGrid& frame) const {
    return ceil_div(frame.height, window) * ceil_div(frame.width, window);
  }

  struct Found {
    int64_t index;  // of the grid, or `count` if there is none
    CellGrid grid;
    int64_t rank;  // of the frame, cell or window within that grid
  };

  // The grid that holds frame, cell or window number `i`.
  MMOPS_HOST_DEVICE Found find(int64_t GridTotals::* unit, int64_t i) const {
    const int64_t g = partition_point(0, count, [&](int64_t g) { return starts[g + 1].*unit <= i; });
    return {g, g < count ? (*this)[g] : CellGrid{}, i - starts[g].*unit};
  }
};

// Writes the running totals, and checks them against the sizes that the caller gave, unless those are
// negative. It is a single step, since a batch has few grids.
struct SumGrids {
  Grids grids;
  int64_t frames, patches, windows;

  MMOPS_HOST_DEVICE void operator()(int64_t, const Faults& faults) const {
    constexpr int64_t kCap = int64_t(1) << 55;  // a grid adds less than 2^48
    GridTotals sum = grids.starts[0] = {};
    for (int64_t g = 0; g < grids.count; ++g) {
      const CellGrid grid = grids[g];
      if (grid.area() == 0) faults.report(FaultKind::kGrid, g, grids.merge);
      grids.starts[g + 1] =
          sum = {sum.frames + grid.frames,
                 min(sum.cells + grid.frames * grid.area(), kCap / (grids.merge * grids.merge)),
                 min(sum.windows + grid.frames * grids.windows_in(grid), kCap)};
    }
    const auto check = [&](int64_t total, int64_t given) {
      if (given >= 0 && total != given) faults.report(FaultKind::kGridTotal, total, given);
    };
    check(sum.frames, frames);
    check(sum.cells * grids.merge * grids.merge, patches);
    check(sum.windows, windows);
  }
};

}  // namespace mmops
