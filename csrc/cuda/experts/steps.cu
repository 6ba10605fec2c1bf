// The instances of `ForEach` for experts.
#include "common/experts/steps.h"
#include "cuda/map/for_each.cuh"

namespace mmops::cuda {

template void run(const ForEach<GroupEnds>&, const Context&);
template void run(const ForEach<CheckPairing>&, const Context&);
template void run(const ForEach<ZeroUnusedRows>&, const Context&);

}  // namespace mmops::cuda
