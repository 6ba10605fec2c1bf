// What `linear_cross_entropy` does between its matrix products, on one block of classes at a time.
#pragma once

#include "common/base/context.h"
#include "common/base/exp_sum.h"
#include "common/base/operands.h"

namespace mmops {

// The logits of every row for classes [first, first + width). Each row starts at an aligned vector, and may
// be written to the end of its last one.
struct LogitBlock {
  char* data;
  int64_t rows, pitch;  // in elements
  int64_t first, width, classes;
  Dtype dtype;
  double softcap;  // 0 for none
  Indices targets;
  int64_t ignore_index;

  template <class T>
  MMOPS_HOST_DEVICE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data) + index * pitch;
  }

  template <class Real>
  MMOPS_HOST_DEVICE Real capped(Real logit) const {
    return softcap == 0 ? logit : Real(softcap) * std::tanh(logit / Real(softcap));
  }

  // The derivative of `capped`, from its result.
  template <class Real>
  MMOPS_HOST_DEVICE Real slope(Real capped) const {
    return softcap == 0 ? 1 : 1 - capped * capped / Real(softcap * softcap);
  }

  // Whether a row with this target has a loss.
  MMOPS_HOST_DEVICE bool counts(int64_t target) const {
    return target != ignore_index && within(target, classes);
  }
};

// Folds a block into each row's running sum. The blocks come in order, and the last one finishes the losses.
struct ClassLosses {
  LogitBlock logits;
  char* sums;    // an `ExpSum` for each row
  char* losses;  // one for each row; until the last block it holds the target's logit

  // One thread calls this for each row, with the sum over the block.
  template <class T>
  MMOPS_HOST_DEVICE void finish_row(int64_t row, ExpSum<Accumulator<T>> block, const Faults& faults) const {
    using Acc = Accumulator<T>;
    ExpSum<Acc>& total = reinterpret_cast<ExpSum<Acc>*>(sums)[row];
    Acc& loss = reinterpret_cast<Acc*>(losses)[row];
    const int64_t target = logits.targets[row];
    total = logits.first == 0 ? block : total + block;
    if (within(target - logits.first, logits.width))
      loss = logits.capped(Acc(logits.row<T>(row)[target - logits.first]));
    if (logits.first + logits.width < logits.classes) return;
    if (target != logits.ignore_index) faults.check(FaultKind::kIndex, target, logits.classes);
    loss = logits.counts(target) ? total.top - loss + std::log(total.sum) : 0;
  }
};

// The gradient of a block: (softmax - one_hot) * grad, for each row.
struct ClassGradients {
  LogitBlock logits;
  const char* sums;   // as `ClassLosses` left them
  const char* grads;  // of the losses, contiguous
  char* out;          // laid out like the logits, and may alias them
};

namespace cpu {
void run(const ClassLosses& job, const Context& context);
void run(const ClassGradients& job, const Context& context);
}  // namespace cpu
namespace cuda {
void run(const ClassLosses& job, const Context& context);
void run(const ClassGradients& job, const Context& context);
}  // namespace cuda

}  // namespace mmops
