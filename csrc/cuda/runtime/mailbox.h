// The host's half of Note [Fault mailbox].
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <mutex>

#include "common/base/faults.h"

namespace mmops::cuda {

class DeviceMailbox {
 public:
  // `device` must be the current one.
  static DeviceMailbox& of(c10::DeviceIndex device);

  // Raises the fault that has been posted, if there is one, and empties the mailbox.
  void poll(bool deferred);

  Faults faults_for(const char* op, bool is_captured);

 private:
  DeviceMailbox();

  Mailbox* mailbox_ = nullptr;  // never freed: a captured graph may post at any time
  MailboxClaim* claim_ = nullptr;
  std::atomic<uint32_t> calls_ = 0;
  std::mutex taking_;
};

}  // namespace mmops::cuda
