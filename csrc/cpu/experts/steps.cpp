// The instances of `ForEach` for experts.
#include "common/experts/steps.h"
#include "cpu/map/for_each.h"

namespace mmops::cpu {

template void run(const ForEach<GroupEnds>&, const Context&);
template void run(const ForEach<CheckPairing>&, const Context&);
template void run(const ForEach<ZeroUnusedRows>&, const Context&);

}  // namespace mmops::cpu
