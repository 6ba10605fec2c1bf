// The instances of `ForEach` for positions.
#include "common/positions/patch_steps.h"
#include "common/positions/token_steps.h"
#include "cuda/map/for_each.cuh"

namespace mmops::cuda {

template void run(const ForEach<SumGrids>&, const Context&);
template void run(const ForEach<PatchPositions>&, const Context&);
template void run(const ForEach<PatchInterpolation>&, const Context&);
template void run(const ForEach<FrameOffsets>&, const Context&);
template void run(const ForEach<WindowOrder>&, const Context&);
template void run(const ForEach<CursorAdvances>&, const Context&);
template void run(const ForEach<TokenPositions>&, const Context&);

}  // namespace mmops::cuda
