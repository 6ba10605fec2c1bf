// Binds the kernels to PyTorch: its device, its stream and its allocator.
#include "ops/backend.h"

#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>

#include "cuda/kernels/engines.h"
#include "cuda/mailbox.h"

namespace mmops::cuda {
namespace {

c10::DataPtr scratch(size_t bytes) {
  return bytes == 0 ? c10::DataPtr() : c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const char* op, c10::Device device)
      : Backend(op),
        guard_(device),
        mailbox_(DeviceMailbox::of(device.index())),
        is_captured_(is_capturing()),
        context_{c10::cuda::getCurrentCUDAStream(device.index()), mailbox_.faults_for(op, is_captured_)} {
    if (!is_captured_) mailbox_.poll(/*deferred=*/true);
  }

  void run(const Route& route, const Cargo& cargo) override {
    check(cuda::move_rows(route, cargo, context_));
  }
  void dot_rows(const RowDots& dots) override { check(cuda::dot_rows(dots, context_)); }
  void run(const ScatterAdd& job) override { check(cuda::scatter_add(job, context_)); }
  void for_each(const Step& step, int64_t count) override { check(cuda::for_each(step, count, context_)); }

  void copy_strided(const StridedCopy& copy) override { check(cuda::copy_strided(copy, context_.stream)); }
  void interleave(const Interleave& job) override { check(cuda::interleave(job, context_.stream)); }

  void sort_pass(const SortPass& pass) override {
    check(cuda::sort_pass(pass, scratch(sort_pass_scratch_bytes(pass)).get(), context_));
  }

  void run(const Segmentation& segmentation, const Reduction& reduction) override {
    const c10::DataPtr partials = scratch(reduce_rows_scratch_bytes(segmentation, reduction));
    check(cuda::reduce_rows(segmentation, reduction, partials.get(), context_));
  }

 private:
  void check(cudaError_t launch) {
    C10_CUDA_CHECK(launch);
    static const bool launches_block = c10::utils::get_env("CUDA_LAUNCH_BLOCKING") == "1";
    if (launches_block && !is_captured_) mailbox_.poll(/*deferred=*/false);
  }

  c10::cuda::CUDAGuard guard_;
  DeviceMailbox& mailbox_;
  bool is_captured_;
  Context context_;
};

}  // namespace

std::unique_ptr<Backend> open_backend(const char* op, c10::Device device) {
  return std::make_unique<CudaBackend>(op, device);
}

at::TensorBase empty(at::IntArrayRef shape, at::ScalarType dtype, c10::Device device) {
  return at::detail::empty_cuda(shape, dtype, device, std::nullopt);
}

bool is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

}  // namespace mmops::cuda
