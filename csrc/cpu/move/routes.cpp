// The row mover's instances.
#include "common/move/index_route.h"
#include "common/move/modality_routes.h"
#include "common/move/plan_routes.h"
#include "cpu/move/move_rows.h"

namespace mmops::cpu {

template void run(const MoveRows<GatherRoute>&, const Context&);
template void run(const MoveRows<DispatchRoute>&, const Context&);
template void run(const MoveRows<SplitRoute>&, const Context&);
template void run(const MoveRows<JoinRoute>&, const Context&);
template void run(const MoveRows<MaskedRoute>&, const Context&);
template void run(const MoveRows<TextImageRoute>&, const Context&);
template void run(const MoveRows<IndexRoute<1>>&, const Context&);
template void run(const MoveRows<IndexRoute<kMaxAxes>>&, const Context&);

}  // namespace mmops::cpu
