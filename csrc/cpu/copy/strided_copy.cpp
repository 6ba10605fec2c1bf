// The strided copy on the CPU: row by row, or in the tiles that the GPU uses, which also suit an L1 cache.
#include <ATen/Parallel.h>
#include <c10/util/SmallVector.h>

#include <cstring>

#include "common/copy/interleave.h"
#include "cpu/copy/stage.h"

namespace mmops::cpu {
namespace {

constexpr int64_t kTaskBytes = 64 << 10;    // the least work that is worth a thread
constexpr int64_t kCachedBytes = 32 << 10;  // a copy this small stays in L1, in whatever order
constexpr int64_t kRowsAhead = 4, kLongestPrefetchedRow = 1024;

// Copies `bytes` from byte `first` of each row in [begin, end). A nonzero kBytes equals `bytes`.
template <int kBytes>
void copy_row_range(const StridedCopy& copy, int64_t begin, int64_t end, int64_t first, int64_t bytes) {
  // An odometer. A wheel that rolls over takes back its own steps.
  struct Wheel {
    int64_t left, extent;
    Offset step, rewind;
  };
  c10::SmallVector<Wheel, 8> wheels;
  Offset at{first, first};
  int64_t rest = begin;
  for (const Axis& axis : copy.axes) {
    wheels.push_back(
        {axis.extent - rest % axis.extent, axis.extent, step_along(axis), step_along(axis, 1 - axis.extent)});
    at.advance(step_along(axis, rest % axis.extent));
    rest /= axis.extent;
  }
  // The hardware's prefetcher does not follow short rows from page to page.
  const int64_t ahead = wheels.empty() ? 0 : kRowsAhead * wheels[0].step.source;
  const int64_t prefetched = kBytes || ahead == 0 || bytes > kLongestPrefetchedRow ? 0 : bytes;
  for (int64_t row = begin; row < end; ++row) {
    const char* source = copy.source(at.tensor) + at.source;
    for (int64_t byte = 0; byte < prefetched; byte += kLineBytes) __builtin_prefetch(source + ahead + byte);
    char* target = copy.target(at.tensor) + at.target;
    for (Wheel& wheel : wheels) {
      if (--wheel.left > 0) {
        at.advance(wheel.step);
        break;
      }
      wheel.left = wheel.extent;
      at.advance(wheel.rewind);
    }
    if constexpr (kBytes)
      std::memcpy(target, source, kBytes);
    else
      copy_lines(target, source, bytes, copy.target(at.tensor) + at.target);
  }
}

void copy_rows(const StridedCopy& copy) {
  const int64_t rows = copy.rows(), bytes = copy.row_bytes;
  if (bytes == access_width(bytes))
    return with_width(bytes, [&](auto width) { copy_row_range<width>(copy, 0, rows, 0, bytes); });
  if (rows >= at::get_num_threads() * 8 || bytes < 2 * kTaskBytes) {
    at::parallel_for(0, rows, ceil_div(kTaskBytes, bytes),
                     [&](int64_t begin, int64_t end) { copy_row_range<0>(copy, begin, end, 0, bytes); });
  } else {  // Too few rows to share out evenly: each thread takes a part of every one.
    at::parallel_for(0, bytes, kTaskBytes, [&](int64_t begin, int64_t end) {
      copy_row_range<0>(copy, 0, rows, begin, end - begin);
    });
  }
}

std::vector<Offset> tabulate(const Walk<kTileBits>& walk, int count) {
  std::vector<Offset> table(count);
  for (int i = 0; i < count; ++i) table[i] = walk[i];
  return table;
}

// See Note [Tiles]. Staging keeps runs that lie a power of two apart from evicting one another.
template <int kBytes>
void copy_tiles(const StridedCopy& copy, const TilePlan& plan) {
  const std::vector<Offset> source_runs = tabulate(plan.source.starts, plan.source.count);
  const std::vector<Offset> target_runs = tabulate(plan.target.starts, plan.target.count);
  const RunPattern pattern(plan);

  const auto copy_tile = [&](const Tile& tile, Stage<kBytes>& stage) {
    const Offset& origin = tile.origin;
    for (const Offset& at : source_runs) {
      const int bytes = plan.source.bytes_in(tile, at);
      if (bytes <= 0) continue;
      stage.put(at.staged, copy.source(origin.tensor + at.tensor) + origin.source + at.source, bytes);
    }
    for (const Offset& at : target_runs) {
      if (plan.target.bytes_in(tile, at) <= 0) continue;
      char* target = copy.target(origin.tensor + at.tensor) + origin.target + at.target;
      stage.take(at.staged, target, plan.written(tile, at, target));
    }
  };
  const int64_t grain = ceil_div(kTaskBytes, plan.staged_bytes);
  at::parallel_for(0, plan.tiles.count(), grain, [&](int64_t begin, int64_t end) {
    Stage<kBytes> stage(plan, pattern);
    for (int64_t index = begin; index < end; ++index) copy_tile(plan.tile(index), stage);
  });
}

}  // namespace

void run(const StridedCopy& copy, const Context&) {
  if (copy.row_bytes >= kLineBytes || copy.rows() * copy.row_bytes <= kCachedBytes) return copy_rows(copy);
  const TilePlan plan = plan_tiles(copy);
  with_width(plan.element_bytes, [&](auto width) { copy_tiles<width>(copy, plan); });
}

// Column by column, in blocks of rows that stay in L1.
void run(const Interleave& job, const Context&) {
  const int columns = job.count * job.inner;
  const int64_t block = ceil_div(kCachedBytes / 2, columns * job.element_bytes);
  with_width(job.element_bytes, [&](auto width) {
    at::parallel_for(0, job.rows, ceil_div(kTaskBytes, columns * width), [&](int64_t begin, int64_t end) {
      for (; begin < end; begin += block) {
        for (int column = 0; column < columns; ++column) {
          const Interleave::Source source = job.sources[column / job.inner];
          const int position = column % job.inner;
          for (int64_t row = begin; row < std::min(begin + block, end); ++row)
            std::memcpy(job.target + row * job.pitch + column * width,
                        job.address(source, row * job.inner + position), width);
        }
      }
    });
  });
}

}  // namespace mmops::cpu
