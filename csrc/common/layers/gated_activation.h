// activation(gate) * up. Forward and backward are both elementwise, and share one kernel template.
#pragma once

#include "common/base/context.h"
#include "common/layers/activations.h"
#include "common/layers/row_space.h"

namespace mmops {

// Operands are kOutputs results, and then kInputs inputs.
template <int kOutputs_, int kInputs_>
struct Gate {
  static constexpr int kOutputs = kOutputs_, kInputs = kInputs_;

  RowSpace<kOutputs + kInputs> space;
  Dtype dtype;
  Activation activation;
};

// (gate, up) to out.
struct GateForward : Gate<1, 2> {
  template <class Real>
  MMOPS_HOST_DEVICE static void apply(Activated<Real> gate, const Real (&in)[2], Real (&out)[1]) {
    out[0] = gate.value * in[1];
  }
};

// (gate, up, grad) to the gradients of gate and up.
struct GateBackward : Gate<2, 3> {
  template <class Real>
  MMOPS_HOST_DEVICE static void apply(Activated<Real> gate, const Real (&in)[3], Real (&out)[2]) {
    out[0] = in[2] * in[1] * gate.slope;
    out[1] = in[2] * gate.value;
  }
};

// The same, and then out.
struct GateAndBackward : Gate<3, 3> {
  template <class Real>
  MMOPS_HOST_DEVICE static void apply(Activated<Real> gate, const Real (&in)[3], Real (&out)[3]) {
    out[0] = in[2] * in[1] * gate.slope;
    out[1] = in[2] * gate.value;
    out[2] = gate.value * in[1];
  }
};

namespace cpu {
void run(const GateForward& job, const Context& context);
void run(const GateBackward& job, const Context& context);
void run(const GateAndBackward& job, const Context& context);
}  // namespace cpu
namespace cuda {
void run(const GateForward& job, const Context& context);
void run(const GateBackward& job, const Context& context);
void run(const GateAndBackward& job, const Context& context);
}  // namespace cuda

}  // namespace mmops
