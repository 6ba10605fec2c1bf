// One pass of a stable radix sort. ops/core/radix_sort.h strings the passes together.
#pragma once

#include "common/base/context.h"
#include "common/base/operands.h"

namespace mmops {

// Nine bits sort up to 511 groups in one pass, and a vocabulary in two.
constexpr int kMaxDigitBits = 9;
constexpr int kMaxBins = 1 << kMaxDigitBits;

// How a label, as the caller gave it, maps to a key: a group, or padding.
enum class KeyKind : uint8_t {
  kGroup,   // the label is the group; negative is padding
  kLocal,   // likewise, and a label past the last group is padding too
  kExpert,  // the label is the group, and only the one just past the last group is padding
  kMask,    // true is group 0; false is padding
  kSide,    // zero is group 0, positive is group 1; negative is padding
};

// Checks the size of group 0, which is the true count of a mask, on the device and so without a sync.
struct CountCheck {
  int64_t expected = -1;  // negative: no check
  bool exact = true;      // false: at most `expected`

  MMOPS_HOST_DEVICE void operator()(int64_t count, const Faults& faults) const {
    if (expected >= 0 && (exact ? count != expected : count > expected))
      faults.report(exact ? FaultKind::kMaskCount : FaultKind::kMaskOverflow, count, expected);
  }
};

// An entry of the sort is 64 bits: the key, and below it the flat position or a small value. Padding has the
// key `groups`, and so sorts last.
struct EntryFormat {
  int position_bits;

  static constexpr EntryFormat of(int64_t count) { return {bit_width(count)}; }

  MMOPS_HOST_DEVICE uint64_t pack(int64_t key, int64_t position) const {
    return uint64_t(key) << position_bits | position;
  }
  MMOPS_HOST_DEVICE int64_t key(uint64_t entry) const { return entry >> position_bits; }
  MMOPS_HOST_DEVICE int32_t position(uint64_t entry) const {
    return entry & ((uint64_t(1) << position_bits) - 1);
  }
};

struct SortPass {
  Labels labels;
  KeyKind kind;
  int64_t groups;
  EntryFormat format;
  int shift, bits;  // the digit, within an entry

  const uint64_t* input = nullptr;  // none in the first pass, which reads the labels

  // Outputs, each optional. Only a sort of one pass knows the offsets, which are then those of its bins.
  uint64_t* entries = nullptr;
  int32_t *slot = nullptr, *source = nullptr, *offsets = nullptr;
  CountCheck check;

  Condition only_if;

  MMOPS_HOST_DEVICE int bins() const { return 1 << bits; }
  MMOPS_HOST_DEVICE int digit(uint64_t entry) const { return uint32_t(entry >> shift) & (bins() - 1); }

  MMOPS_HOST_DEVICE int64_t key_of(int64_t label) const {
    if (kind == KeyKind::kMask) return label == 0;
    if (label < 0) return groups;
    return kind == KeyKind::kSide ? label > 0 : min(label, groups);
  }

  MMOPS_HOST_DEVICE void check_label(int64_t label, const Faults& faults) const {
    if (kind == KeyKind::kGroup && label >= groups) faults.report(FaultKind::kKey, label, groups);
    if (kind == KeyKind::kExpert && !within(label, groups + 1))
      faults.report(FaultKind::kExpert, label, groups);
  }

  // Of many labels, only the one of the greatest severity need be checked. Where a negative label is a fault,
  // that order is the unsigned one. This function is its own inverse.
  MMOPS_HOST_DEVICE int64_t severity(int64_t label) const {
    return label ^ (kind == KeyKind::kExpert ? INT64_MIN : 0);
  }

  MMOPS_HOST_DEVICE void write_bin(int bin, int32_t begin, const Faults& faults) const {
    if (offsets && bin <= groups) offsets[bin] = begin;
    if (bin == 1) check(begin, faults);
  }

  MMOPS_HOST_DEVICE void write_slot(uint64_t entry, int32_t rank) const {
    slot[format.position(entry)] = format.key(entry) < groups ? rank : -1;
  }

  MMOPS_HOST_DEVICE void write_source(uint64_t entry, int32_t rank) const {
    source[rank] = format.key(entry) < groups ? format.position(entry) : -1;
  }
};

namespace cpu {
void run(const SortPass& job, const Context& context);
}
namespace cuda {
void run(const SortPass& job, const Context& context);
}

// Where each group starts among the sorted entries, after a sort of several passes.
struct GroupOffsets {
  const uint64_t* entries;
  int64_t count;
  EntryFormat format;
  int32_t* offsets;

  MMOPS_HOST_DEVICE void operator()(int64_t group, const Faults&) const {
    offsets[group] = partition_point(0, count, [&](int64_t i) { return format.key(entries[i]) < group; });
  }
};

// Where each sequence of a padded batch starts among its real tokens, whose flat positions are `source`.
struct SequenceOffsets {
  const int32_t* source;  // ascending, and then -1
  int64_t count, length;
  int32_t* offsets;

  MMOPS_HOST_DEVICE void operator()(int64_t sequence, const Faults&) const {
    offsets[sequence] =
        partition_point(0, count, [&](int64_t i) { return within(source[i], sequence * length); });
  }
};

// Marks the positions whose key comes again later.
struct MarkSuperseded {
  const uint64_t* entries;
  int64_t count, groups;
  EntryFormat format;
  bool* superseded;

  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults&) const {
    const int64_t key = format.key(entries[i]);
    superseded[format.position(entries[i])] =
        key < groups && i + 1 < count && format.key(entries[i + 1]) == key;
  }
};

}  // namespace mmops
