// `ForEach` on the CPU.
#pragma once

#include <ATen/Parallel.h>

#include "common/map/for_each.h"

namespace mmops::cpu {

// One thread's part. A step that can do a range faster than its members one by one specializes this.
template <class Step>
void run_range(const Step& step, int64_t first, int64_t last, const Faults& faults) {
  for (int64_t i = first; i < last; ++i) step(i, faults);
}

template <class Step>
void run(const ForEach<Step>& job, const Context& context) {
  constexpr int64_t kGrain = 4096;
  at::parallel_for(0, job.count, kGrain,
                   [&](int64_t first, int64_t last) { run_range(job.step, first, last, context.faults); });
}

}  // namespace mmops::cpu
