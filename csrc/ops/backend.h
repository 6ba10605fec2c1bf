// The engines that ops are built from, on whichever device a call runs.
#pragma once

#include <ATen/core/TensorBase.h>

#include <memory>

#include "common/interleave.h"
#include "common/jobs.h"
#include "common/limits.h"
#include "common/strided_copy.h"

namespace mmops {

// One call's use of a device. Opening a CUDA backend makes the device current and raises any fault that an
// earlier call left there, so a kernel opens it before it does any work.
class Backend {
 public:
  explicit Backend(const char* op) : op_(op) {}
  virtual ~Backend() = default;

  void move_rows(const Route& any, const Cargo& cargo) {
    if (has_work(std::visit([](const auto& route) { return route.moves(); }, any), cargo.row_bytes))
      run(any, cargo);
  }
  void reduce_rows(const Segmentation& any, const Reduction& job) {
    if (has_work(std::visit([](const auto& cut) { return cut.visits(); }, any), job.row_bytes)) run(any, job);
  }
  void scatter_add(const ScatterAdd& job) {
    if (has_work(job.locator.entries, job.row_bytes)) run(job);
  }

  virtual void sort_pass(const SortPass& pass) = 0;
  virtual void dot_rows(const RowDots& dots) = 0;
  virtual void for_each(const Step& step, int64_t count) = 0;
  virtual void copy_strided(const StridedCopy& copy) = 0;
  virtual void interleave(const Interleave& job) = 0;

 private:
  virtual void run(const Route& route, const Cargo& cargo) = 0;
  virtual void run(const Segmentation& segmentation, const Reduction& reduction) = 0;
  virtual void run(const ScatterAdd& job) = 0;

  // Rows of no width have their indices checked like any others, unless there are too many for that to be
  // quick.
  bool has_work(int64_t visits, int64_t row_bytes) const {
    if (visits == 0 || (row_bytes == 0 && visits > kMaxKeys)) return false;
    TORCH_CHECK(visits < kMaxVisits && row_bytes < kMaxBytes / visits, "mmops::", op_, ": cannot visit ",
                visits, " rows of ", row_bytes, " bytes: expected fewer than 2^40 rows and 2^55 bytes");
    return true;
  }

  const char* op_;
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
