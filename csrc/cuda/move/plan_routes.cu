// The row mover's instances for dispatch, split and join.
#include "common/move/plan_routes.h"
#include "cuda/move/move_rows.cuh"

namespace mmops::cuda {

template void run(const MoveRows<DispatchRoute>&, const Context&);
template void run(const MoveRows<SplitRoute>&, const Context&);
template void run(const MoveRows<JoinRoute>&, const Context&);

}  // namespace mmops::cuda
