// Checks a plan against the index whose sort it spares a backward.
//
// Note [A plan that fits]
// A plan's entries and its keys each make a set of pairs, of a key's position and its value, and the two sets
// must be the same. Looking each pair up reads at random places, which on an H100 added 10% to 44% to an op
// and its backward. So both are read in order, and the sums of their pairs' hashes are compared. A pair's
// hash is the product of its scrambled halves, as in Freivalds' check. That finds every single change or
// swap, and misses any other difference with a chance of about 2^-31.
#pragma once

#include "common/reduce/segments.h"

namespace mmops {

// It reports a fault if they differ.
struct PlanFit {
  Offsets plan;  // whose index is the plan's source. That and the keys are contiguous, and equally long.
  Indices keys;
  bool are_groups;  // if not, the keys are the entries' numbers, as a `slot` is

  // The entries from the plan's first offset to its last.
  struct Used {
    int begin, end;

    template <class Int>
    MMOPS_HOST_DEVICE bool has(Int entry) const {
      return begin <= entry && entry < end;
    }
  };

  MMOPS_HOST_DEVICE Used used() const {
    const auto offset = [&](int64_t m) { return int(max<int64_t>(min(plan.offsets[m], plan.entries), 0)); };
    return {offset(0), offset(plan.segments)};
  }

  // What entry i, which is in `group`, and key i add to a sum that must come to 0.
  template <class Key>
  MMOPS_HOST_DEVICE static uint64_t balance(bool are_groups, int i, uint32_t position, int group, Key key,
                                            Used used) {
    const bool is_key = are_groups ? key >= 0 : used.has(key);
    return hash(used.has(i) ? position : ~0u, are_groups ? group : i) - hash(i, is_key ? key : -1);
  }

  // Calls `f` with the sources and the keys, as pointers to their own types.
  template <class F>
  void visit(F f) const {
    const auto typed = [](const Indices& indices, auto g) {
      indices.is_int64 ? g(reinterpret_cast<const int64_t*>(indices.data))
                       : g(reinterpret_cast<const int32_t*>(indices.data));
    };
    typed(plan.index, [&](auto source) { typed(keys, [&](auto own) { f(source, own); }); });
  }

 private:
  // One to one, and 0 only for -1. Both factors are odd.
  MMOPS_HOST_DEVICE static uint32_t scrambled(uint32_t value, uint32_t first, uint32_t second) {
    const uint32_t bits = (value + 1) * first;
    return (bits ^ bits >> 15) * second;
  }

  MMOPS_HOST_DEVICE static uint64_t hash(uint32_t position, uint32_t key) {
    return uint64_t(scrambled(position, 0x9e3779b1, 0x85ebca77)) * scrambled(key, 0xc2b2ae3d, 0x27d4eb2f);
  }
};

namespace cpu {
void run(const PlanFit& job, const Context& context);
}
namespace cuda {
void run(const PlanFit& job, const Context& context);
}

}  // namespace mmops
