// Running jobs on whichever device a call is for. See Note [Jobs].
#pragma once

#include <c10/core/DeviceGuard.h>

#include <optional>

#include "common/base/limits.h"
#include "common/map/for_each.h"
#include "common/move/move_rows.h"
#include "common/reduce/reduce_rows.h"

namespace mmops {

// One call's use of a device. On CUDA, making one makes the device current and raises any fault that an
// earlier call left there, so an op makes it before it does any work. The ops that it then calls raise none:
// the fault might be its own, and its work half done.
class Backend {
 public:
  Backend(const char* op, c10::Device device);

  template <class Job>
  void run(const Job& job) const {
#ifdef MMOPS_WITH_CUDA
    if (cuda_) return run_on(job, *cuda_);
#endif
    run_on(job, cpu_);
  }

  // Null on the CPU.
  const cuda::DeviceInfo* gpu() const { return cuda_ ? &cuda_->device : nullptr; }

  // For a job that only CUDA has, once `gpu()` has said that it can.
  template <class Job>
  void run_on_gpu(const Job& job) const {
#ifdef MMOPS_WITH_CUDA
    run_on(job, cuda_.value());
#endif
  }

  // The engines that many ops share.

  template <class Route>
  void move_rows(const Route& route, const MoveParams& params) const {
    if (has_work(route.moves(), params.row_bytes)) run(MoveRows<Route>{route, params});
  }

  template <template <class> class Reducer = Sum, class Segmentation>
  void reduce_rows(const Segmentation& segmentation, const Reduction& reduction) const {
    if (has_work(segmentation.visits(), reduction.row_bytes))
      run(ReduceRows<Segmentation, Reducer>{segmentation, reduction});
  }

  template <class Step>
  void for_each(const Step& step, int64_t count) const {
    run(ForEach<Step>{step, count});
  }

  // Whether a job that visits this many rows needs to run. It throws past the limits. Rows of no width have
  // their indices checked like any others, unless there are too many for that to be quick.
  bool has_work(int64_t visits, int64_t row_bytes) const;

 private:
  template <class Job, class Context>
  static void run_on(const Job& job, const Context& context) {
    using cpu::run;  // hides the member, so that the context's namespace is searched
    run(job, context);
  }

  // Counts the backends that this thread has open.
  struct Nesting {
    Nesting() { ++depth; }
    ~Nesting() { --depth; }

    static thread_local int depth;
  };

  Nesting nesting_;
  cpu::Context cpu_;
  c10::OptionalDeviceGuard guard_;
  std::optional<cuda::Context> cuda_;
};

}  // namespace mmops
