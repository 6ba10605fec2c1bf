// The steps that check a plan against the index whose sort it spares a backward.
//
// Note [A plan that fits]
// A plan's entries and its keys each make a set of pairs, of a key's position and its value, and the two sets
// must be the same. Looking each pair up reads at random places, which on an H100 added 10% to 44% to an op
// and its backward. So both are read in order, and the sums of their pairs' hashes are compared. Two sets
// that differ have the same sum with a chance of 2^-64.
#pragma once

#include "common/base/faults.h"
#include "common/base/operands.h"

namespace mmops {

// A step takes several entries and as many keys, so that their loads overlap.
struct HashPairs {
  static constexpr int kPerStep = 8;

  Indices keys, source, offsets;
  // Each entry's group, if the keys are groups. Otherwise they are the entries' numbers, as a `slot` is.
  const int32_t* groups;
  uint64_t* balances;  // for each step, its entries' hashes less its keys'

  MMOPS_HOST_DEVICE int64_t steps() const { return ceil_div(keys.count, kPerStep); }

  // SplitMix64's mixing, which is one to one.
  MMOPS_HOST_DEVICE static uint64_t hash(uint64_t position, uint64_t key) {
    uint64_t bits = (position << 32) + key + 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  MMOPS_HOST_DEVICE void operator()(int64_t first, const Faults&) const {
    const int64_t begin = offsets[0], end = offsets[offsets.count - 1];
    const auto is_entry = [&](int64_t entry) { return begin <= entry && entry < end; };
    Index positions[kPerStep], own[kPerStep];
    int32_t planned[kPerStep];
    for (int j = 0; j < kPerStep; ++j) {
      const int64_t i = min(first + j * steps(), keys.count - 1);
      positions[j] = source.load(i), own[j] = keys.load(i), planned[j] = groups ? groups[i] : i;
    }
    uint64_t balance = 0;
    for (int j = 0; j < kPerStep; ++j) {
      const int64_t i = first + j * steps(), position = positions[j], key = own[j];
      if (i >= keys.count) continue;
      if (is_entry(i)) balance += hash(position, planned[j]);
      if (groups ? key >= 0 : is_entry(key)) balance -= hash(i, key);
    }
    balances[first] = balance;
  }
};

struct CheckBalance {
  const int64_t* balance;

  MMOPS_HOST_DEVICE void operator()(int64_t, const Faults& faults) const {
    if (*balance != 0) faults.report(FaultKind::kOtherKeys, 0, 0);
  }
};

}  // namespace mmops
