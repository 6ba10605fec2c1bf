// Adds narrow rows in order. Locating them is the greater cost, and is what the threads share.
#include "cpu/engines.h"
#include "cpu/rows.h"

namespace mmops::cpu {

void scatter_add(const ScatterAdd& job, const Faults& faults) {
  const int64_t entries = job.locator.entries;
  const std::unique_ptr<int64_t[]> cells(new int64_t[entries]);
  at::parallel_for(0, entries, grain_of(sizeof(int64_t)), [&](int64_t first, int64_t last) {
    for (int64_t entry = first; entry < last; ++entry) cells[entry] = job.locator(entry, faults);
  });
  job.visit([&](auto type) {
    using T = typename decltype(type)::type;
    for (int64_t entry = 0; entry < entries; ++entry) {
      if (cells[entry] < 0) continue;
      const Row from = job.values[entry], to = job.x[cells[entry]];
      for (int64_t byte = 0; byte < job.row_bytes; byte += sizeof(T))
        *reinterpret_cast<T*>(to.at(byte)) += *reinterpret_cast<const T*>(from.at(byte));
    }
  });
}

}  // namespace mmops::cpu
