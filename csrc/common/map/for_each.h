// The simplest engine: independent work on each of a range of integers.
#pragma once

#include "common/base/context.h"

namespace mmops {

// A step has `void operator()(int64_t i, const Faults&) const`, which is called for i in [0, count).
template <class Step>
struct ForEach {
  const Step& step;
  int64_t count;
};

namespace cpu {
template <class Step>
void run(const ForEach<Step>& job, const Context& context);
}
namespace cuda {
template <class Step>
void run(const ForEach<Step>& job, const Context& context);
}

}  // namespace mmops
