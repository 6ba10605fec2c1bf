// The row reducer's instances for sums.
#include "common/reduce/choices.h"
#include "common/reduce/runs.h"
#include "common/reduce/segments.h"
#include "cuda/reduce/reduce_rows.cuh"

namespace mmops::cuda {

template void run(const ReduceRows<Choices>&, const Context&);
template void run(const ReduceRows<Broadcasts>&, const Context&);
template void run(const ReduceRows<Runs>&, const Context&);
template void run(const ReduceRows<Bins>&, const Context&);
template void run(const ReduceRows<Offsets>&, const Context&);

}  // namespace mmops::cuda
