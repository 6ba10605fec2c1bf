#include "cuda/runtime/mailbox.h"

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/util/CallOnce.h>

#include "cuda/runtime/probes.h"

namespace mmops::cuda {

DeviceMailbox& DeviceMailbox::of(c10::DeviceIndex device) {
  static c10::once_flag made[C10_COMPILE_TIME_MAX_GPUS];
  static DeviceMailbox* mailboxes[C10_COMPILE_TIME_MAX_GPUS];
  c10::call_once(made[device], [&] { mailboxes[device] = new DeviceMailbox; });
  return *mailboxes[device];
}

DeviceMailbox::DeviceMailbox() {
  // The first call may come during a graph capture, which allows an allocation only in relaxed mode.
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  C10_CUDA_CHECK(cudaHostAlloc(reinterpret_cast<void**>(&mailbox_), sizeof(Mailbox), cudaHostAllocMapped));
  *mailbox_ = {};
  C10_CUDA_CHECK(find_mailbox_claim(&claim_));
}

void DeviceMailbox::poll(bool deferred) {
  const auto is_full = [&] {
    return __atomic_load_n(&mailbox_->posted, __ATOMIC_ACQUIRE) !=
           __atomic_load_n(&mailbox_->taken, __ATOMIC_RELAXED);
  };
  if (!is_full()) return;
  const std::lock_guard lock(taking_);
  if (!is_full()) return;
  const Fault fault = mailbox_->fault;
  __atomic_store_n(&mailbox_->taken, mailbox_->posted, __ATOMIC_RELEASE);
  raise_fault(fault, deferred);
}

Faults DeviceMailbox::faults_for(const char* op, bool is_captured) {
  return {op, mailbox_, claim_, is_captured ? 0 : calls_.fetch_add(1, std::memory_order_relaxed) + 1};
}

}  // namespace mmops::cuda
