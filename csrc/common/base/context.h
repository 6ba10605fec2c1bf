// What a kernel is given beside its job.
//
// Note [Jobs]
// A job is a plain struct that describes some work: pointers, strides and sizes, with nothing of PyTorch. Its
// header declares `run(job, context)` in `mmops::cpu` and in `mmops::cuda`, and `Backend::run` finds those by
// the context's type. No list of jobs exists: a new one is a header and a source file for each device.
//
// An engine that serves many ops is a template over the job. Its definition is in a header under cpu/ and
// one under cuda/, and a source file instantiates it for each job that it serves.
#pragma once

#include <cstddef>
#include <memory>

#include "common/base/faults.h"

struct CUstream_st;

namespace mmops::cpu {

struct Context {
  Faults faults;  // a report throws, so a job that writes to an argument looks for faults first
};

}  // namespace mmops::cpu

namespace mmops::cuda {

// What tuning policies go by.
struct DeviceInfo {
  int sm_count;
  int64_t l2_bytes;
  int shared_bytes_per_sm;
  int major;         // of its compute capability
  int architecture;  // that its kernels were compiled for, such as 90. It may be older than the device.
  bool has_wgmma;    // they were compiled for sm_90a
};

// The card on which every policy was measured.
constexpr DeviceInfo kH100{132, 50 << 20, 228 << 10, 9, 90, true};

class DeviceMailbox;

// One call's use of the current device and stream. cuda/runtime binds it to PyTorch.
struct Context {
  using Scratch = std::unique_ptr<void, void (*)(void*)>;

  Context(const char* op, int device_index);

  // Throws if an earlier call left a fault on the device.
  void raise_earlier_fault() const;
  // Memory that kernels may use if they are launched on `stream` before it is destroyed.
  Scratch scratch(size_t bytes) const;
  // Throws if a launch returned an error.
  void check_launch(int error) const;

  const DeviceInfo& device;
  DeviceMailbox& mailbox;
  CUstream_st* stream;
  bool is_captured;
  Faults faults;
};

}  // namespace mmops::cuda
