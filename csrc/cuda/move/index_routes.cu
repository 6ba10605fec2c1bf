// The row mover's instances for indices, masks and token types.
#include "common/move/index_route.h"
#include "common/move/modality_routes.h"
#include "cuda/move/move_rows.cuh"

namespace mmops::cuda {

template void run(const MoveRows<GatherRoute>&, const Context&);
template void run(const MoveRows<MaskedRoute>&, const Context&);
template void run(const MoveRows<TextImageRoute>&, const Context&);
template void run(const MoveRows<IndexRoute<1>>&, const Context&);
template void run(const MoveRows<IndexRoute<kMaxAxes>>&, const Context&);

}  // namespace mmops::cuda
