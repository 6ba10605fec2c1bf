// Adds narrow rows in order. The threads share the work of locating them.
#include "common/reduce/scatter_add.h"
#include "cpu/base/rows.h"

namespace mmops::cpu {
namespace {

constexpr int kBatch = 16;

// `Locator::find` for the usual batch, in a fraction of the instructions. False if the batch is not whole, or
// has a mask, an index tensor that is not flat, or an index that is negative or faulty.
bool find_plain(const Locator<>& locator, int64_t first, int64_t (&cells)[kBatch]) {
  if (locator.length || first + kBatch > locator.entries) return false;
  for (int t = 0; t < locator.count; ++t) {
    const Indices& indices = locator.terms[t].index;
    if (indices.axes.rank > 1) return false;
    const int64_t extent = locator.terms[t].extent, stride = indices.axes.stride[0];
    const char* at = indices.data + first * stride;
    for (int i = 0; i < kBatch; ++i) {
      const int64_t index = indices.is_int64 ? *reinterpret_cast<const int64_t*>(at + i * stride)
                                             : *reinterpret_cast<const int32_t*>(at + i * stride);
      if (!within(index, extent)) return false;
      cells[i] = cells[i] * extent + index;
    }
  }
  return true;
}

// Where each entry's row of `x` starts, or null if it has none. A batch of nulls follows.
Scratch<char*> locate(const ScatterAdd& job, const Faults& faults) {
  const int64_t batches = ceil_div(job.locator.entries, kBatch) + 1;
  Scratch<char*> targets(batches * kBatch);
  at::parallel_for(0, batches, grain_of(kBatch * sizeof(char*)), [&](int64_t first, int64_t last) {
    for (int64_t entry = first * kBatch; entry < last * kBatch; entry += kBatch) {
      int64_t cells[kBatch] = {};
      if (!find_plain(job.locator, entry, cells)) job.locator.find(entry, 1, cells, faults);
      for (int i = 0; i < kBatch; ++i) targets[entry + i] = cells[i] < 0 ? nullptr : job.x[cells[i]].data;
    }
  });
  return targets;
}

}  // namespace

void run(const ScatterAdd& job, const Context& context) {
  const auto targets = locate(job, context.faults);
  const auto for_each_entry = [&](auto add) {
    for (int64_t entry = 0; entry < job.locator.entries; ++entry) {
      __builtin_prefetch(targets[entry + kBatch]);
      if (targets[entry]) add(job.values[entry].data, targets[entry]);
    }
  };
  job.visit([&](auto type) {
    using T = typename decltype(type)::type;
    const auto add = [](char* from, char* to) { *reinterpret_cast<T*>(to) += *reinterpret_cast<T*>(from); };
    if (job.row_bytes == sizeof(T)) return for_each_entry(add);
    const bool is_contiguous = (job.x.access() | job.values.access()).contiguous;
    for_each_entry([&](char* from, char* to) {
      for (int64_t byte = 0; byte < job.row_bytes; byte += sizeof(T))
        if (is_contiguous)
          add(from + byte, to + byte);
        else
          add(from + job.values.inner.offset(byte), to + job.x.inner.offset(byte));
    });
  });
}

}  // namespace mmops::cpu
