// The engines that ops are built from, on whichever device a call runs.
#pragma once

#include <ATen/core/TensorBase.h>

#include <memory>

#include "common/interleave.h"
#include "common/jobs.h"
#include "common/strided_copy.h"

namespace mmops {

// One call's use of a device. Opening a CUDA backend makes the device current and raises any fault that an
// earlier call left there, so a kernel opens it before it does any work.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual void move_rows(const Route& route, const Cargo& cargo) = 0;
  virtual void sort_pass(const SortPass& pass) = 0;
  virtual void reduce_rows(const Segmentation& segmentation, const Reduction& reduction) = 0;
  virtual void dot_rows(const RowDots& dots) = 0;
  virtual void scatter_add(const ScatterAdd& job) = 0;
  virtual void for_each(const Step& step, int64_t count) = 0;
  virtual void copy_strided(const StridedCopy& copy) = 0;
  virtual void interleave(const Interleave& job) = 0;
};

namespace cpu {
std::unique_ptr<Backend> open_backend(const char* op);
}

namespace cuda {
std::unique_ptr<Backend> open_backend(const char* op, c10::Device device);
at::TensorBase empty(at::IntArrayRef shape, at::ScalarType dtype, c10::Device device);
bool is_capturing();
}  // namespace cuda

}  // namespace mmops
