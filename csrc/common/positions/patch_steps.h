// The steps that lay out a vision tower's input. If `SumGrids` reported a fault, they still write values that
// are safe to index with.
#pragma once

#include "common/positions/grids.h"

namespace mmops {

// A patch's place in its frame, and the frame's size, in patches.
struct PatchPlace {
  int64_t row = 0, column = 0, height = 1, width = 1;

  MMOPS_HOST_DEVICE PatchPlace(const Grids& grids, int64_t patch) {
    const int64_t merge = grids.merge, inner = patch % (merge * merge);
    const auto [index, grid, rank] = grids.find(&GridTotals::cells, patch / (merge * merge));
    if (grid.area() == 0) return;
    row = rank % grid.area() / grid.width * merge + inner / merge;
    column = rank % grid.width * merge + inner % merge;
    height = grid.height * merge;
    width = grid.width * merge;
  }
};

struct PatchPositions {
  Grids grids;
  int64_t* positions;  // [patches, 2]

  MMOPS_HOST_DEVICE void operator()(int64_t patch, const Faults&) const {
    const PatchPlace place(grids, patch);
    positions[2 * patch] = place.row;
    positions[2 * patch + 1] = place.column;
  }
};

// Bilinear interpolation in a table of `side` by `side` entries, whose corners lie on the frame's.
struct PatchInterpolation {
  Grids grids;
  int64_t side;
  int64_t* indices;  // [patches, 4]
  float* weights;

  struct Taps {
    int64_t index[2];
    float weight[2];
  };

  // The two neighbours along one side. The float32 operations are in transformers' order, to match its bits.
  MMOPS_HOST_DEVICE Taps taps(int64_t i, int64_t size) const {
    const float at = float(i) * float(side - 1) / float(max<int64_t>(size - 1, 1));
    const int64_t below = at;
    const float past = at - float(below);
    return {{min(below, side - 1), min(below + 1, side - 1)}, {1 - past, 1 - (1 - past)}};
  }

  MMOPS_HOST_DEVICE void operator()(int64_t patch, const Faults&) const {
    const PatchPlace place(grids, patch);
    const Taps down = taps(place.row, place.height), across = taps(place.column, place.width);
    for (int corner = 0; corner < 4; ++corner) {
      indices[4 * patch + corner] = down.index[corner / 2] * side + across.index[corner % 2];
      weights[4 * patch + corner] = down.weight[corner / 2] * across.weight[corner % 2];
    }
  }
};

// The first patch of each frame.
struct FrameOffsets {
  Grids grids;
  int32_t* offsets;

  MMOPS_HOST_DEVICE void operator()(int64_t frame, const Faults& faults) const {
    const auto [index, grid, rank] = grids.find(&GridTotals::frames, frame);
    const int64_t patch = (grids.starts[index].cells + rank * grid.area()) * grids.merge * grids.merge;
    if (patch > INT32_MAX) faults.report(FaultKind::kOffset, patch, INT32_MAX);
    offsets[frame] = min<int64_t>(patch, INT32_MAX);
  }
};

// Windows tile each frame from its top left corner, row by row. Those at the far edges are cut short.
struct WindowOrder {
  Grids grids;
  int64_t cells, windows;
  int64_t* order;    // [cells]: the cell at each place in window order
  int32_t* offsets;  // [windows + 1]: the first patch of each window

  MMOPS_HOST_DEVICE int64_t steps() const { return max(cells, windows + 1); }

  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults&) const {
    if (i < cells) order[i] = min(cell_at(i), cells - 1);
    if (i <= windows) offsets[i] = min(first_cell_of(i), cells) * grids.merge * grids.merge;
  }

 private:
  MMOPS_HOST_DEVICE int64_t cell_at(int64_t place) const {
    const auto [index, grid, rank] = grids.find(&GridTotals::cells, place);
    if (grid.area() == 0) return place;
    const int64_t side = grids.window, in_frame = rank % grid.area();
    const int64_t top = in_frame / (side * grid.width) * side, height = min(side, grid.height - top);
    const int64_t in_band = in_frame - top * grid.width;
    const int64_t left = in_band / (height * side) * side, width = min(side, grid.width - left);
    const int64_t in_window = in_band - left * height;
    return place - in_frame + (top + in_window / width) * grid.width + left + in_window % width;
  }

  MMOPS_HOST_DEVICE int64_t first_cell_of(int64_t window) const {
    const auto [index, grid, rank] = grids.find(&GridTotals::windows, window);
    if (grid.area() == 0) return grids.starts[index].cells;
    const int64_t side = grids.window, across = ceil_div(grid.width, side),
                  per_frame = grids.windows_in(grid);
    const int64_t top = rank % per_frame / across * side, left = rank % across * side;
    return grids.starts[index].cells + rank / per_frame * grid.area() + top * grid.width +
           left * min(side, grid.height - top);
  }
};

}  // namespace mmops
