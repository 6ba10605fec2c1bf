// A layer of experts, computed in either of two ways.
//
// Note [What the experts keep]
// Autograd would keep the packed tokens, the first product, the gate's result and the second product. Our
// backward keeps the first product alone, and gathers and gates again. It carries the gradient unweighted
// through the second product, so that the gradient of a router's weight is a dot product with the gate's
// result, which is narrow.
//
// Note [The range of float16]
// Unweighted, that product could overflow under a loss scale where the weighted one would not. So in float16
// each token's gradient is first divided by a power of two, which is exact, until it is small. The divisor
// comes back together with the router's weight, before anything more is rounded.
#pragma once

#include "ops/core/registry.h"

namespace mmops {

// `weights` may be undefined.
struct Experts {
  Tensor x, slot, source, offsets, weights, gate_up, down;
  std::string_view activation;
};

// Of x, weights, gate_up and down.
using ExpertGradients = std::array<Tensor, 4>;
using WantedGradients = std::array<bool, 4>;

// Of differentiable ops, on any device and dtype.
namespace composed {

// Any may be absent.
struct Extras {
  Tensor gate_up_bias, down_bias;
  std::optional<double> limit;
};

Tensor first_product(const Experts& experts);
Tensor finish(const Experts& experts, Tensor first, In base, const Extras& extras = {});
ExpertGradients backward(const Experts& experts, In first, In grad, WantedGradients wanted);

}  // namespace composed

// Of our own grouped products, which gather as they load and gate as they store.
namespace fused {

bool serves(const Op& op, const Backend& backend, const Experts& experts);
// It fills `first`, unless that is empty.
Tensor forward(const Op& op, const Backend& backend, const Experts& experts, In first, In base);
ExpertGradients backward(const Op& op, const Backend& backend, const Experts& experts, In first, In grad,
                         WantedGradients wanted);

}  // namespace fused

// A gradient for the second product. See Note [The range of float16].
struct Shrunk {
  Tensor grad;
  Tensor divisors;  // float32, by token; undefined if there is no need for any

  Shrunk(const Experts& experts, In grad);
};

// Uninitialized, and transposed if `matrices` is.
Tensor empty_gradient(const Op& op, In matrices);

}  // namespace mmops
