// Binds the kernels to PyTorch: its stream, its allocator and its errors.
#include "common/base/context.h"

#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/util/CallOnce.h>
#include <c10/util/env.h>

#include "cuda/runtime/mailbox.h"
#include "cuda/runtime/probes.h"
#include "cuda/runtime/tensors.h"

namespace mmops::cuda {
namespace {

// `device` must be the current one.
const DeviceInfo& info_of(int device) {
  static c10::once_flag known[C10_COMPILE_TIME_MAX_GPUS];
  static DeviceInfo infos[C10_COMPILE_TIME_MAX_GPUS];
  c10::call_once(known[device], [&] {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, which, device));
      return value;
    };
    Target target{};
    C10_CUDA_CHECK(find_compiled_target(&target));
    infos[device] = {attribute(cudaDevAttrMultiProcessorCount),
                     attribute(cudaDevAttrL2CacheSize),
                     attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
                     attribute(cudaDevAttrComputeCapabilityMajor),
                     target.architecture,
                     target.has_wgmma};
  });
  return infos[device];
}

}  // namespace

Context::Context(const char* op, int device_index)
    : device(info_of(device_index)),
      mailbox(DeviceMailbox::of(device_index)),
      stream(c10::cuda::getCurrentCUDAStream(device_index)),
      is_captured(is_capturing()),
      faults(mailbox.faults_for(op, is_captured)) {}

void Context::raise_earlier_fault() const {
  if (!is_captured) mailbox.poll(/*deferred=*/true);
}

Context::Scratch Context::scratch(size_t bytes) const {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  return {bytes == 0 ? nullptr : allocator::raw_alloc(bytes), allocator::raw_delete};
}

void Context::check_launch(int error) const {
  C10_CUDA_CHECK(cudaError_t(error));
  static const bool launches_block = c10::utils::get_env("CUDA_LAUNCH_BLOCKING") == "1";
  if (launches_block && !is_captured) mailbox.poll(/*deferred=*/false);
}

at::TensorBase empty(at::IntArrayRef shape, at::ScalarType dtype, c10::Device device) {
  return at::detail::empty_cuda(shape, dtype, device, std::nullopt);
}

at::TensorBase empty_strided(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype,
                             c10::Device device) {
  return at::detail::empty_strided_cuda(shape, strides, dtype, device);
}

bool is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

}  // namespace mmops::cuda
