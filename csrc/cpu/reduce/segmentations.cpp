// The row reducer's instances.
#include "common/reduce/choices.h"
#include "common/reduce/runs.h"
#include "common/reduce/segments.h"
#include "cpu/reduce/reduce_rows.h"

namespace mmops::cpu {

template void run(const ReduceRows<Choices>&, const Context&);
template void run(const ReduceRows<Broadcasts>&, const Context&);
template void run(const ReduceRows<Runs>&, const Context&);
template void run(const ReduceRows<Bins>&, const Context&);
template void run(const ReduceRows<Offsets>&, const Context&);
template void run(const ReduceRows<Offsets, Extreme>&, const Context&);
template void run(const ReduceRows<Offsets, Ties>&, const Context&);

}  // namespace mmops::cpu
