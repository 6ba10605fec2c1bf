// What other families use of the layer ops.
#pragma once

#include "common/layers/activations.h"
#include "ops/core/registry.h"

namespace mmops::ops {

inline const Call<Tensor(In gate, OptionalIn up, std::string_view activation)> gated_activation{
    "gated_activation"};
// The gradients of gate and of up. Without `up`, the first holds both and the second is empty.
inline const Call<std::tuple<Tensor, Tensor>(In grad, In gate, OptionalIn up, std::string_view activation)>
    gated_activation_backward{"_gated_activation_backward"};
// The same two, and the gate's result. It has no derivative.
inline const Call<std::tuple<Tensor, Tensor, Tensor>(In grad, In gate, OptionalIn up,
                                                     std::string_view activation)>
    gate_and_backward{"_gate_and_backward"};

}  // namespace mmops::ops

namespace mmops {

// In the order of `Activation`.
constexpr std::string_view kActivationNames[] = {"silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid"};

Activation parse_activation(const Op& op, std::string_view name);

// Returns the shape of the gate's result.
c10::SymDimVector check_gate(const Op& op, In gate, OptionalIn up, std::string_view activation);

}  // namespace mmops
