// The work round an attention library's calls.
#include "common/attention/merge.h"
#include "common/attention/sequences.h"
#include "common/attention/steps.h"
#include "cpu/base/rows.h"
#include "cpu/map/for_each.h"

namespace mmops::cpu {

void run(const CheckSequences& job, const Context& context) {
  for (int64_t s = 0; s <= job.count(); ++s) job.is_sound(s, context.faults);  // a fault throws
  for (int64_t s = 0; s <= job.lists.capacity; ++s) job.list(s, true);
  const Span covered = job.covered(true);
  for (int64_t i = 0; i < job.rows - covered.size(); ++i) job.clear(i, covered);
}

void run(const MergeRows& job, const Context& context) {
  visit_float(job.dtype, [&](auto type) {
    using Step = MergeHead<typename decltype(type)::type>;
    run(ForEach<Step>{Step{job}, job.steps()}, context);
  });
}

template void run(const ForEach<FindRuns>&, const Context&);
template void run(const ForEach<MaskPairs>&, const Context&);
template void run(const ForEach<SelectShortRuns>&, const Context&);
template void run(const ForEach<ListLongRuns>&, const Context&);

}  // namespace mmops::cpu
