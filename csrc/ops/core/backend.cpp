#include "ops/core/backend.h"

namespace mmops {

thread_local int Backend::Nesting::depth = 0;

Backend::Backend(const char* op, c10::Device device) : cpu_{{op}} {
  if (device.is_cpu()) return;
  TORCH_CHECK(device.is_cuda(), "mmops::", op,
              ": expected tensors on the CPU or a CUDA device, but they are on ", device);
#ifdef MMOPS_WITH_CUDA
  guard_.reset_device(device);
  cuda_.emplace(op, device.index());
  if (Nesting::depth == 1) cuda_->raise_earlier_fault();
#else
  TORCH_CHECK(
      false, "mmops::", op, ": torch_mmops was built without CUDA: no toolkit was found, torch was a CPU or ",
      "ROCm build, or MMOPS_CUDA was 0. Set CUDA_HOME to an NVIDIA toolkit and install torch_mmops again.");
#endif
}

bool Backend::has_work(int64_t visits, int64_t row_bytes) const {
  if (visits == 0 || (row_bytes == 0 && visits > kMaxKeys)) return false;
  TORCH_CHECK(visits < kMaxVisits && row_bytes < kMaxBytes / visits, "mmops::", cpu_.faults.op,
              ": cannot visit ", visits, " rows of ", row_bytes,
              " bytes: expected fewer than 2^40 rows and 2^55 bytes");
  return true;
}

}  // namespace mmops
