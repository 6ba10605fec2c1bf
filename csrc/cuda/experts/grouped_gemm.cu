#include "cuda/experts/kernels.h"

namespace mmops::cuda {

template <class Epilogue>
void run(const GroupedGemm<Epilogue>& job, const Context& context) {
  using namespace experts;
  if constexpr (!std::is_same_v<Epilogue, GateProductBackward>)
    if (is_thin(job)) return run_thin(job, context);
  context.device.has_wgmma && !job.is_portable ? run_hopper(job, context) : run_portable(job, context);
}

template void run(const GroupedGemm<StoreProduct>&, const Context&);
template void run(const GroupedGemm<GateProduct>&, const Context&);
template void run(const GroupedGemm<GateProductBackward>&, const Context&);

}  // namespace mmops::cuda
