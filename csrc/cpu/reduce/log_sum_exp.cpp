// The row reducer's instance for `LogSumExp`.
#include "common/reduce/log_sum_exp.h"
#include "common/reduce/segments.h"
#include "cpu/reduce/reduce_rows.h"

namespace mmops::cpu {

template void run(const ReduceRows<Offsets, LogSumExp>&, const Context&);

}  // namespace mmops::cpu
