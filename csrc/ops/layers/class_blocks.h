// The loss of a linear head and its gradients, a block of classes at a time.
//
// Note [Class blocks]
// The forward computes each block's logits and folds them into an online softmax for each row. The backward
// turns a block's logits into their gradient, and multiplies that twice: into the block's own rows of the
// weight's gradient, which are thus rounded once, and into a float32 sum for the input's gradient. The
// forward keeps the logits of as many blocks as fit a fixed budget, and the backward recomputes the others.
#pragma once

#include "ops/core/op.h"

namespace mmops {

struct LinearHead {
  const Tensor &input, &weight, &bias, &target;  // [N, H], [V, H], [V] or undefined, [N]
  int64_t ignore_index;
  double softcap;  // 0 for none
};

// How many logits the forward keeps.
SymInt kept_logits(const LinearHead& head);

// Fills `losses`, [N], and `sums`, [N, 2]. `kept` has `kept_logits` elements, or none.
void class_losses(const Op& op, const LinearHead& head, const Tensor& losses, const Tensor& sums,
                  const Tensor& kept);

// Fills those of the three gradients that are defined.
void class_gradients(const Op& op, const LinearHead& head, const Tensor& grad, const Tensor& sums,
                     const Tensor& kept, const Tensor& input_grad, const Tensor& weight_grad,
                     const Tensor& bias_grad);

}  // namespace mmops
