#include <ATen/Parallel.h>

#include <algorithm>

#include "cpu/engines.h"

namespace mmops::cpu {
namespace {

constexpr int64_t kGrain = 4096;

template <class Body>
void run(const Body& body, int64_t first, int64_t last, const Faults& faults) {
  for (int64_t i = first; i < last; ++i) body(i, faults);
}

// These two steps each search a sorted array. A thread searches once, and then walks on from there.

void run(const GroupOffsets& step, int64_t first, int64_t last, const Faults& faults) {
  step(first, faults);
  const auto [entries, count, format, offsets] = step;
  for (int64_t group = first + 1, entry = offsets[first]; group < last; ++group) {
    while (entry < count && format.key(entries[entry]) < group) ++entry;
    offsets[group] = entry;
  }
}

void run(const SegmentIds& step, int64_t first, int64_t last, const Faults&) {
  const Indices& offsets = step.segmentation.offsets;
  int64_t entry = std::clamp(offsets[0], first, last);
  std::fill(step.ids + first, step.ids + entry, -1);
  for (int64_t m = std::max<int64_t>(step.segmentation.owner(entry), 0);
       m < step.segmentation.segments && entry < last; ++m) {
    const int64_t end = std::clamp(offsets[m + 1], entry, last);
    std::fill(step.ids + entry, step.ids + end, m);
    entry = end;
  }
  std::fill(step.ids + entry, step.ids + last, -1);
}

}  // namespace

void for_each(const Step& step, int64_t count, const Faults& faults) {
  std::visit(
      [&](const auto& body) {
        at::parallel_for(0, count, kGrain,
                         [&](int64_t first, int64_t last) { run(body, first, last, faults); });
      },
      step);
}

}  // namespace mmops::cpu
