// The steps that give a language model's tokens their positions in time, height and width.
//
// Each row has a *cursor*: the next free position. A text token takes it and advances it by 1. The tokens of
// an image or a video add their coordinates to it, and the last of them advances it by the grid's longer
// side. So one step writes each token's advance, a scan adds those up, and another step writes the positions.
#pragma once

#include "common/positions/grids.h"

namespace mmops {

// A plan of the tokens by type: 0 is text, 1 image and 2 video. A type's n-th token is its grids' n-th cell.
struct TypedTokens {
  const int32_t *slot, *source, *offsets;
  int64_t length;         // of a row
  Grids grids[2];         // of the images, and of the videos
  bool frames_are_apart;  // each frame of a video is placed like an image

  struct Token {
    int type;  // -1 for padding
    int64_t grid_index;
    CellGrid grid;  // empty unless it is of an image or a video
    int64_t rank;   // within its grid, or within its frame if frames are apart

    MMOPS_HOST_DEVICE bool is_last() const { return rank + 1 == grid.frames * grid.area(); }
  };

  MMOPS_HOST_DEVICE Token operator[](int64_t token) const {
    const int64_t sorted = slot[token];
    const int type = sorted < 0 ? -1 : (sorted >= offsets[1]) + (sorted >= offsets[2]);
    if (type <= 0) return {type};
    auto [index, grid, rank] = grids[type - 1].find(&GridTotals::cells, sorted - offsets[type]);
    if (type == 2 && frames_are_apart && grid.area() > 0) grid.frames = 1, rank %= grid.area();
    return {type, index, grid, rank};
  }
};

struct CursorAdvances {
  TypedTokens tokens;
  int64_t* advances;

  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults&) const {
    const TypedTokens::Token token = tokens[i];
    advances[i] = token.type == 0 ? 1 : token.is_last() ? max(token.grid.height, token.grid.width) : 0;
  }
};

struct TokenPositions {
  TypedTokens tokens;
  int64_t count;
  const int64_t* cursors;  // after each token
  Indices time_steps;      // optional: for each video, the time between its frames
  int64_t* positions;      // [3, count]

  MMOPS_HOST_DEVICE int64_t cursor_before(int64_t i) const {
    return i % tokens.length == 0 ? 0 : cursors[i - 1];
  }

  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults& faults) const {
    const TypedTokens::Token token = tokens[i];
    const int64_t cursor = token.type < 0 ? 0 : cursor_before(i);
    int64_t time = 0, row = 0, column = 0;
    if (token.type > 0 && !fits_grid(i, token)) {
      faults.report(FaultKind::kGridTokens, i, 0);
    } else if (token.type > 0) {
      const int64_t step = token.type == 2 && time_steps ? time_steps[token.grid_index] : 1;
      time = multiply(token.rank / token.grid.area(), step);
      row = token.rank % token.grid.area() / token.grid.width;
      column = token.rank % token.grid.width;
    }
    positions[i] = add(cursor, time);
    positions[count + i] = cursor + row;
    positions[2 * count + i] = cursor + column;
  }

 private:
  // Whether the token has a grid and, unless it is that grid's last, the next token of its type is in the
  // same row with the same cursor. So a grid may not be cut short, span rows, or have text inside it.
  MMOPS_HOST_DEVICE bool fits_grid(int64_t i, const TypedTokens::Token& token) const {
    if (token.grid.area() == 0 || token.is_last()) return token.grid.area() > 0;
    if (tokens.slot[i] + 1 == tokens.offsets[token.type + 1]) return false;
    const int64_t next = tokens.source[tokens.slot[i] + 1];
    return next / tokens.length == i / tokens.length && cursor_before(next) == cursor_before(i);
  }
};

}  // namespace mmops
