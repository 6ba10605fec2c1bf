#include "ops/planner.h"

namespace mmops {

void check_sortable(const Op& op, int64_t count, int64_t groups) {
  TORCH_CHECK(count <= kMaxKeys, op, "cannot sort ", count, " keys: expected fewer than 2^31");
  TORCH_CHECK(bit_width(groups) + bit_width(count) <= 64, op, "cannot sort ", count, " keys into ", groups,
              " groups: the two counts together must fit in 64 bits");
}

void sort_keys(const Op& op, Backend& backend, const SortKeys& keys, const SortOutputs& outputs) {
  // Only the bits in use are sorted, in digits of equal width.
  const int key_bits = std::max(bit_width(keys.groups), 1);
  const int passes = ceil_div(key_bits, kMaxDigitBits), digit_bits = ceil_div(key_bits, passes);
  const int64_t count = keys.labels.count;
  check_sortable(op, count, keys.groups);

  SortPass pass{keys.labels, keys.kind, keys.groups, keys.format(), 0, digit_bits};
  Tensor scratch;
  if (passes > 1) scratch = op.empty({2, count}, at::kLong);
  const auto buffer = [&](int i) {
    return static_cast<uint64_t*>(scratch.mutable_data_ptr()) + i % 2 * count;
  };
  for (int i = 0; i < passes - 1; ++i) {
    pass.entries = buffer(i);
    backend.sort_pass(pass);
    pass.input = pass.entries;
    pass.shift += digit_bits;
  }

  const bool searches_offsets = passes > 1 && outputs.offsets;
  pass.entries = outputs.entries || !searches_offsets ? outputs.entries : buffer(passes - 1);
  pass.slot = outputs.slot;
  pass.source = outputs.source;
  pass.offsets = searches_offsets ? nullptr : outputs.offsets;
  pass.check = outputs.check;
  backend.sort_pass(pass);
  if (searches_offsets)
    backend.for_each(GroupOffsets{pass.entries, count, pass.format, outputs.offsets}, keys.groups + 1);
}

Tensor sorted_entries(const Op& op, Backend& backend, const SortKeys& keys) {
  const Tensor entries = op.empty({keys.labels.count}, at::kUInt64);
  SortOutputs outputs;
  outputs.entries = entries.data_ptr<uint64_t>();
  sort_keys(op, backend, keys, outputs);
  return entries;
}

Tensor find_superseded(const Op& op, Backend& backend, const Tensor& targets, int64_t places) {
  const SortKeys keys{op.labels(targets), KeyKind::kGroup, places};
  const Tensor entries = sorted_entries(op, backend, keys),
               superseded = op.empty({targets.numel()}, at::kBool);
  backend.for_each(MarkSuperseded{entries.data_ptr<uint64_t>(), targets.numel(), places, keys.format(),
                                  superseded.data_ptr<bool>()},
                   targets.numel());
  return superseded;
}

void scatter_by_mask(const Op& op, Backend& backend, const Tensor& mask, int64_t expected, bool accumulate,
                     const Reduction& job) {
  const Tensor rank = op.empty({mask.numel()}, at::kInt);
  SortOutputs ranked{rank.data_ptr<int32_t>()};
  ranked.check = {expected, /*exact=*/true};
  sort_keys(op, backend, {op.labels(mask), KeyKind::kMask, 1}, ranked);

  const bool in_place = job.out.data == job.base.data;
  if (accumulate)
    backend.reduce_rows(Choices{{}, mask.numel(), mask.numel(), 1, op.indices(rank), in_place}, job);
  else
    backend.move_rows(MaskedRoute{{}, in_place ? Rows{} : job.base, job.rows, job.out, {}, ranked.slot},
                      {job.row_bytes});
}

}  // namespace mmops
