// How a strided copy with short rows is cut into tiles.
//
// Note [Tiles]
// A tile is a box over as many axes as it takes to make long contiguous runs on both sides. The source's runs
// are copied whole into a staging buffer, and the target's runs are gathered from it. A matrix transpose, an
// interleave of three channels and a shuffle of twelve short axes differ only in the box.
//
// The staging buffer is one more strided layout, whose strides equal the source's modulo 16. So an aligned
// vector of the source is an aligned vector of the buffer, however odd the sizes are, and an element's place
// in the buffer is the sum of two terms: one for its target run and one for its position in that run.
//
// A long target run is split into pieces along one axis, the split axis, to keep the table of positions
// small. The last piece may be cut short, and so may the last tile along the outermost axis of either side.
// These are the three cuts.
//
// Note [Whole sectors]
// A GPU writes part of a 32-byte sector far more slowly than all of it: an H100 finished only about 4e9 runs
// with ragged ends a second, a third of copy speed at 128 bytes a run. So where two runs meet along the split
// axis, the first writes on to the end of its sector, and the second starts there. To that end a tile may
// stage a halo: the first sector's worth of the next tile.
#pragma once

#include "common/copy/walk.h"

namespace mmops {

// A tile has fewer than 2^kTileBits runs on either side, and a target run fewer elements.
constexpr int kTileBits = 13;

constexpr int kSplit = 0;  // the split axis's index among the cuts

// A warp gathers 8 consecutive vectors from each of 4 target runs.
constexpr int kGatherVecs = 8, kGatherRuns = 4;

struct Tile {
  Offset origin;
  int extent[kCuts];  // what is staged along each cut axis
};

// The contiguous pieces of a tile, on one side.
struct TileRuns {
  Walk<kTileBits> starts;  // from the tile's origin
  int count;               // `starts` may go on, into a part of the halo that no one reads.
  int bytes;               // of a whole run
  struct {
    int extent, stride;  // A run that lies across a cut axis has extent 1, and all its bytes as the stride.
  } cut[kCuts];

  // What `tile` holds of the run at `start`; zero or less if nothing.
  MMOPS_HOST_DEVICE int bytes_in(const Tile& tile, const Offset& start) const {
    int left = bytes;
    for (int c = 0; c < kCuts; ++c)
      left -= max(start.cut[c] + cut[c].extent - tile.extent[c], 0) * cut[c].stride;
    return left;
  }
};

struct ByteRange {
  int begin, end;
};

struct TilePlan {
  int element_bytes;  // the widest piece of a row that is aligned wherever it occurs
  Walk<31> tiles;     // Cut coordinates count tiles here, and entries elsewhere.
  struct {
    int64_t total;
    int step, staged;  // They differ by the halo.
  } cut[kCuts];
  TileRuns source, target;  // A target run includes what it may take over from the next.
  struct {
    int piece, piece_bytes;  // a target run's own share of the split axis
    int round_to;            // kSectorBytes, or 1 if no run takes over from the next
  } split;
  Walk<kTileBits> positions;  // the elements of a target run
  int position_count;         // how many of them can be written
  bool positions_have_leads;  // whether a target run draws on source tensors of unlike misalignment
  int64_t source_span;        // from the first byte of a source tensor to its last
  int source_vecs;            // the most aligned vectors that a source run touches
  int staged_bytes;           // the size of the staging buffer
  int swizzle_shift;

  // A tile's shared memory: the staging buffer, 16 bytes for each run and 2 for each position.
  int footprint() const { return staged_bytes + (source.count + target.count) * 16 + position_count * 2; }

  MMOPS_HOST_DEVICE Tile tile(uint32_t index) const {
    Tile tile{tiles[index], {}};
    for (int c = 0; c < kCuts; ++c)
      tile.extent[c] = min<int64_t>(cut[c].staged, cut[c].total - int64_t(tile.origin.cut[c]) * cut[c].step);
    return tile;
  }

  // What `tile` writes of the target run at `start`, which lies at `address`. See Note [Whole sectors].
  MMOPS_HOST_DEVICE ByteRange written(const Tile& tile, const Offset& start, const char* address) const {
    const auto round_up = [&](int byte) {
      return byte + int(-(uintptr_t(address) + byte) & (split.round_to - 1));
    };
    const bool has_halo = cut[kSplit].staged > cut[kSplit].step;
    const bool follows = start.cut[kSplit] > 0 || (has_halo && tile.origin.cut[kSplit] > 0);
    const int excess = max(start.cut[kSplit] + split.piece - cut[kSplit].step, 0);
    const int own = split.piece_bytes - excess * target.cut[kSplit].stride;
    return {follows ? round_up(0) : 0, min(round_up(own), target.bytes_in(tile, start))};
  }
};

// Shuffles the vectors within each kSwizzleBytes of shared memory, to spread a gather over the banks.
constexpr int kSwizzleBytes = 128;
MMOPS_HOST_DEVICE uint32_t swizzle(uint32_t staged, int shift) {
  return staged ^ (staged >> shift & (kSwizzleBytes - kVecBytes));
}

TilePlan plan_tiles(const StridedCopy& copy);

}  // namespace mmops
