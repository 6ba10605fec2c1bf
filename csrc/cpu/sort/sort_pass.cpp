// One stable counting pass, with a tile for each thread.
#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "common/sort/sort_pass.h"
#include "cpu/base/rows.h"

namespace mmops::cpu {
namespace {

constexpr int64_t kMinTile = 8192;

constexpr int kBatch = 512;

template <class Bits>
MMOPS_VECTORIZED void decode(const Labels& format, const Bits* bits, int count, int64_t* __restrict labels) {
  for (int i = 0; i < count; ++i) labels[i] = format.decode(bits[i]);
}

// Returns the greatest severity of a label.
MMOPS_VECTORIZED int64_t pack(const SortPass pass, const int64_t* labels, int64_t first, int count,
                              uint64_t* __restrict entries) {
  int64_t worst = INT64_MIN;
  for (int i = 0; i < count; ++i) {
    entries[i] = pass.format.pack(pass.key_of(labels[i]), first + i);
    worst = std::max(worst, pass.severity(labels[i]));
  }
  return worst;
}

// The entries from `first` on: those of the pass before, or else the labels, packed into `buffer`.
const uint64_t* read_entries(const SortPass& pass, int64_t first, int count, uint64_t* __restrict buffer,
                             const Faults& faults) {
  if (pass.input) return pass.input + first;
  int64_t labels[kBatch];
  pass.labels.visit([&](auto type) {
    using Bits = typename decltype(type)::type;
    const Labels& from = pass.labels;
    if (from.axes.rank == 1 && from.axes.stride[0] == sizeof(Bits))
      decode(from, reinterpret_cast<const Bits*>(from.data) + first, count, labels);
    else
      for (int i = 0; i < count; ++i) labels[i] = from.decode(from.load<Bits>(first + i));
  });
  pass.check_label(pass.severity(pack(pass, labels, first, count, buffer)), faults);
  return buffer;
}

// Calls `f(tile, entries, count)` for batches of entries, in order within a tile.
template <class F>
void for_each_batch(const SortPass& pass, int64_t tiles, const Faults& faults, F f) {
  at::parallel_for(0, tiles, 1, [&](int64_t first_tile, int64_t last_tile) {
    uint64_t buffer[kBatch];
    for (int64_t tile = first_tile; tile < last_tile; ++tile) {
      const int64_t end = pass.labels.count * (tile + 1) / tiles;
      for (int64_t first = pass.labels.count * tile / tiles; first < end; first += kBatch) {
        const int count = std::min<int64_t>(end - first, kBatch);
        f(tile, read_entries(pass, first, count, buffer, faults), count);
      }
    }
  });
}

// These take the pass by value, so that its fields stay in registers across the stores.

void count_digits(const SortPass pass, const uint64_t* entries, int count, int32_t* counts) {
  for (int i = 0; i < count; ++i) ++counts[pass.digit(entries[i])];
}

void place(const SortPass pass, const uint64_t* entries, int count, int32_t* next) {
  int32_t ranks[kBatch];
  for (int i = 0; i < count; ++i) ranks[i] = next[pass.digit(entries[i])]++;
  for (int i = 0; pass.slot && i < count; ++i) pass.write_slot(entries[i], ranks[i]);
  for (int i = 0; pass.source && i < count; ++i) pass.write_source(entries[i], ranks[i]);
  for (int i = 0; pass.entries && i < count; ++i) pass.entries[ranks[i]] = entries[i];
}

}  // namespace

void run(const SortPass& pass, const Context& context) {
  const Faults& faults = context.faults;
  const int64_t tiles = std::clamp<int64_t>(pass.labels.count / kMinTile, 1, at::get_num_threads());
  std::vector<std::array<int32_t, kMaxBins>> next(tiles);
  for_each_batch(pass, tiles, faults, [&](int64_t tile, const uint64_t* entries, int count) {
    count_digits(pass, entries, count, next[tile].data());
  });

  int32_t rank = 0;
  for (int bin = 0; bin < pass.bins(); ++bin) {
    pass.write_bin(bin, rank, faults);
    for (auto& counts : next) rank += std::exchange(counts[bin], rank);
  }

  for_each_batch(pass, tiles, faults, [&](int64_t tile, const uint64_t* entries, int count) {
    place(pass, entries, count, next[tile].data());
  });
}

}  // namespace mmops::cpu
