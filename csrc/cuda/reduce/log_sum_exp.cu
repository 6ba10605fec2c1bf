// The row reducer's instance for `LogSumExp`.
#include "common/reduce/log_sum_exp.h"
#include "common/reduce/segments.h"
#include "cuda/reduce/reduce_rows.cuh"

namespace mmops::cuda {

template void run(const ReduceRows<Offsets, LogSumExp>&, const Context&);

}  // namespace mmops::cuda
