#include "ops/core/precompiled.h"

#include "ops/core/radix_sort.h"

namespace mmops {
namespace {

// Only the bits in use are sorted, in digits of equal width.
struct Digits {
  int count, bits;
};

Digits digits_of(const Op& op, int64_t count, int64_t groups, EntryFormat format) {
  const int key_bits = std::max(bit_width(groups), 1), passes = ceil_div(key_bits, kMaxDigitBits);
  TORCH_CHECK(count <= kMaxKeys, op, "cannot sort ", count, " keys: expected fewer than 2^31");
  TORCH_CHECK(key_bits + format.position_bits <= 64, op, "cannot sort ", count, " keys into ", groups,
              " groups: the two counts together must fit in 64 bits");
  return {passes, int(ceil_div(key_bits, passes))};
}

}  // namespace

void sort_keys(const Op& op, const Backend& backend, const SortKeys& keys, const SortOutputs& outputs) {
  const int64_t count = keys.labels.count;
  const auto [passes, digit_bits] = digits_of(op, count, keys.groups, keys.format());
  SortPass pass{keys.labels, keys.kind, keys.groups, keys.format(), keys.format().position_bits, digit_bits};
  Tensor scratch;
  if (passes > 1) scratch = op.empty({2, count}, at::kLong);
  const auto buffer = [&](int i) {
    return static_cast<uint64_t*>(scratch.mutable_data_ptr()) + i % 2 * count;
  };
  for (int i = 0; i < passes - 1; ++i) {
    pass.entries = buffer(i);
    backend.run(pass);
    pass.input = pass.entries;
    pass.shift += digit_bits;
  }

  const bool searches_offsets = passes > 1 && outputs.offsets;
  pass.entries = searches_offsets ? buffer(passes - 1) : nullptr;
  pass.slot = outputs.slot;
  pass.source = outputs.source;
  pass.offsets = searches_offsets ? nullptr : outputs.offsets;
  pass.check = outputs.check;
  backend.run(pass);
  if (searches_offsets)
    backend.for_each(GroupOffsets{pass.entries, count, pass.format, outputs.offsets}, keys.groups + 1);
}

Tensor sorted_entries(const Op& op, const Backend& backend, int64_t count, int64_t groups, EntryFormat format,
                      c10::function_ref<void(uint64_t*)> write_entries, Condition only_if) {
  const auto [passes, digit_bits] = digits_of(op, count, groups, format);
  Tensor entries = op.empty({count}, at::kUInt64), spare = op.empty({count}, at::kUInt64);
  write_entries(entries.data_ptr<uint64_t>());
  SortPass pass{{nullptr, count}, KeyKind::kGroup, groups, format, format.position_bits, digit_bits};
  pass.only_if = only_if;
  for (int i = 0; i < passes; ++i, pass.shift += digit_bits) {
    pass.input = entries.data_ptr<uint64_t>();
    pass.entries = spare.data_ptr<uint64_t>();
    backend.run(pass);
    std::swap(entries, spare);
  }
  return entries;
}

Tensor find_superseded(const Op& op, const Backend& backend, int64_t count, int64_t places,
                       c10::function_ref<void(uint64_t*)> write_entries) {
  const EntryFormat format = EntryFormat::of(count);
  const Tensor entries = sorted_entries(op, backend, count, places, format, write_entries),
               superseded = op.empty({count}, at::kBool);
  backend.for_each(
      MarkSuperseded{entries.data_ptr<uint64_t>(), count, places, format, superseded.data_ptr<bool>()},
      count);
  return superseded;
}

}  // namespace mmops
