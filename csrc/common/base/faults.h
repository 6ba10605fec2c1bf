// Wrong values inside tensors, and how a kernel reports them.
//
// Note [Fault mailbox]
// A device-side assert would end the process's use of the GPU. A CUDA kernel instead drops the bad access
// and posts to a mailbox in mapped host memory, which the host polls with one plain load. The mailbox holds
// a fault while `posted != taken`. Threads compete for it on a counter in device memory, so the first fault
// wins and the rest are dropped until the host has taken it.
#pragma once

#include "common/base/math.h"

namespace mmops {

enum class FaultKind : int32_t {
  kKey,           // a key of `bound` or more
  kExpert,        // an expert outside 0..bound, where `bound` itself is padding
  kSlot,          // a slot past `bound` packed rows
  kSource,        // a source outside `bound` keys
  kPairing,       // key `value` and packed row `bound` of a plan do not name each other
  kOtherKeys,     // a plan does not fit the index that it came with
  kIndex,         // an index outside `bound` rows
  kOffset,        // an offset outside 0..bound
  kOffsetOrder,   // an offset below the one before it, `bound`
  kGroupSize,     // a group of `value` rows in a part of `bound`
  kMaskCount,     // `value` true entries where there must be `bound`
  kMaskOverflow,  // `value` true entries where at most `bound` fit
  kBinCount,      // a count outside 0..bound
  kGrid,          // grid number `value` has a bad size, for a merge of `bound`
  kGridTotal,     // the grids make `value` of something, where there must be `bound`
  kGridTokens,    // token number `value` does not fit its grid
  kLength,        // a sequence of `value` rows, where `bound` is the most
  kBrokenSpan,    // span number `value` is not one run in the sequence that starts at row `bound`
};

struct Fault {
  const char* op;  // a string literal on the host
  FaultKind kind;
  int64_t value, bound;
};

// Throws IndexError. `deferred` says that the fault belongs to an earlier call than the one that raises it.
[[noreturn]] void raise_fault(const Fault& fault, bool deferred = false);

struct Mailbox {
  uint32_t posted, taken;
  Fault fault;
};

// The mailbox's counterpart in device memory, on which threads compete to post.
struct MailboxClaim {
  uint32_t posted;
  uint32_t call;  // the last call that posted
};

// Where one call's kernels report. On the CPU a report throws.
struct Faults {
  const char* op;
  Mailbox* mailbox = nullptr;
  MailboxClaim* claim = nullptr;
  // Keeps a call from posting again if the host takes its fault while it still runs. It is zero in a
  // captured graph, where every replay must be able to post.
  uint32_t call = 0;

  MMOPS_HOST_DEVICE void report(FaultKind kind, int64_t value, int64_t bound) const {
#ifdef __CUDA_ARCH__
    if (call != 0 && static_cast<volatile MailboxClaim*>(claim)->call == call) return;
    const uint32_t taken = static_cast<volatile Mailbox*>(mailbox)->taken;
    if (atomicCAS(&claim->posted, taken, taken + 1) != taken) return;
    claim->call = call;
    mailbox->fault = {op, kind, value, bound};
    __threadfence_system();
    static_cast<volatile Mailbox*>(mailbox)->posted = taken + 1;
#else
    raise_fault({op, kind, value, bound});
#endif
  }

  // Whether 0 <= value < bound, with a report if not.
  MMOPS_HOST_DEVICE bool check(FaultKind kind, int64_t value, int64_t bound) const {
    if (within(value, bound)) return true;
    report(kind, value, bound);
    return false;
  }
};

// Half-open.
struct Span {
  int64_t begin = 0, end = 0;

  MMOPS_HOST_DEVICE int64_t size() const { return end - begin; }
};

// [begin, end) if it lies in order within [0, limit]; else a report and an empty span.
MMOPS_HOST_DEVICE Span checked_span(int64_t begin, int64_t end, int64_t limit, const Faults& faults) {
  if (0 <= begin && begin <= end && end <= limit) return {begin, end};
  if (within(begin, limit + 1) && within(end, limit + 1))
    faults.report(FaultKind::kOffsetOrder, end, begin);
  else
    faults.report(FaultKind::kOffset, within(begin, limit + 1) ? end : begin, limit);
  return {};
}

}  // namespace mmops
