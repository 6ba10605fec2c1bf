#include "common/base/faults.h"

#include <c10/util/Exception.h>

namespace mmops {
namespace {

std::string describe(const Fault& fault) {
  const int64_t value = fault.value, bound = fault.bound;
  switch (fault.kind) {
    case FaultKind::kKey: return c10::str("key ", value, " is out of range for ", bound, " groups");
    case FaultKind::kExpert:
      return c10::str("expert ", value, " is out of range for ", bound, " experts; only ", bound,
                      " itself, which expert parallelism uses, is padding");
    case FaultKind::kSlot: return c10::str("slot ", value, " is out of range for ", bound, " packed rows");
    case FaultKind::kSource: return c10::str("source ", value, " is out of range for ", bound, " keys");
    case FaultKind::kPairing:
      return c10::str("the plan's slot and source disagree about key ", value, " and packed row ", bound);
    case FaultKind::kOtherKeys:
      return "the plan does not fit index: it was made of other keys, or its capacity dropped some";
    case FaultKind::kIndex: return c10::str("index ", value, " is out of range for size ", bound);
    case FaultKind::kOffset: return c10::str("offset ", value, " is outside 0..", bound);
    case FaultKind::kOffsetOrder: return c10::str("offsets decrease, from ", bound, " to ", value);
    case FaultKind::kGroupSize: return c10::str("a group has ", value, " rows, but its part holds ", bound);
    case FaultKind::kMaskCount:
      return c10::str("the mask has ", value, " true entries, but ", bound, " are needed");
    case FaultKind::kMaskOverflow:
      return c10::str("the mask has ", value, " true entries, but size is ", bound);
    case FaultKind::kBinCount: return c10::str("count ", value, " is outside 0..", bound);
    case FaultKind::kGrid:
      return c10::str("grid ", value,
                      " must have sizes from 1 to 65,535, and its height and width must be multiples of ",
                      bound, "; a video must also have enough frames to merge");
    case FaultKind::kGridTotal: return c10::str("the grids make ", value, ", but the size given is ", bound);
    case FaultKind::kGridTokens:
      return c10::str("the image or video tokens do not match their grids, at flat position ", value);
    case FaultKind::kLength: return c10::str("a sequence has ", value, " rows, but max_length is ", bound);
    case FaultKind::kBrokenSpan:
      return c10::str("span ", value, " is not one run of tokens in the sequence that starts at row ", bound);
  }
  return "unknown fault";
}

}  // namespace

void raise_fault(const Fault& fault, bool deferred) {
  C10_THROW_ERROR(
      IndexError,
      c10::str("mmops::", fault.op, ": ", describe(fault),
               deferred ? ". This fault is from an earlier call on this device, possibly another "
                          "thread's; the call that raised it did nothing. Set CUDA_LAUNCH_BLOCKING=1 "
                          "to raise faults where they happen."
                        : ""));
}

}  // namespace mmops
