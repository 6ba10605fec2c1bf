// One stable counting pass, with a tile for each thread.
#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "cpu/engines.h"

namespace mmops::cpu {
namespace {

constexpr int64_t kLeastTile = 8192;

// Calls `f(pass, tile, entry)` for each entry, in order within a tile. Each thread copies the pass, to
// keep its fields in registers across the stores.
template <class F>
void for_each_entry(const SortPass& shared_pass, int64_t tiles, const Faults& faults, F f) {
  at::parallel_for(0, tiles, 1, [&](int64_t first_tile, int64_t last_tile) {
    const SortPass pass = shared_pass;
    for (int64_t tile = first_tile; tile < last_tile; ++tile) {
      const int64_t begin = pass.labels.count * tile / tiles, end = pass.labels.count * (tile + 1) / tiles;
      if (pass.input) {
        for (int64_t i = begin; i < end; ++i) f(pass, tile, pass.input[i]);
        continue;
      }
      pass.labels.visit([&](auto type) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t label = pass.labels.decode(pass.labels.load<typename decltype(type)::type>(i));
          pass.check_label(label, faults);
          f(pass, tile, pass.format.pack(pass.key_of(label), i));
        }
      });
    }
  });
}

}  // namespace

void sort_pass(const SortPass& pass, const Faults& faults) {
  const int64_t tiles = std::clamp<int64_t>(pass.labels.count / kLeastTile, 1, at::get_num_threads());
  std::vector<std::array<int32_t, kMaxBins>> next(tiles);
  for_each_entry(pass, tiles, faults, [&](const SortPass& pass, int64_t tile, uint64_t entry) {
    ++next[tile][pass.digit(entry)];
  });

  int32_t rank = 0;
  for (int bin = 0; bin < pass.bins(); ++bin) {
    pass.write_bin(bin, rank, faults);
    for (auto& counts : next) rank += std::exchange(counts[bin], rank);
  }

  for_each_entry(pass, tiles, faults, [&](const SortPass& pass, int64_t tile, uint64_t entry) {
    const int32_t rank = next[tile][pass.digit(entry)]++;
    pass.write_slot(entry, rank);
    pass.write_sorted(entry, rank);
  });
}

}  // namespace mmops::cpu
