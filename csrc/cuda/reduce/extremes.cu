// The row reducer's instances for maxima, minima and their derivatives.
#include "common/reduce/segments.h"
#include "cuda/reduce/reduce_rows.cuh"

namespace mmops::cuda {

template void run(const ReduceRows<Offsets, Extreme>&, const Context&);
template void run(const ReduceRows<Offsets, Ties>&, const Context&);

}  // namespace mmops::cuda
