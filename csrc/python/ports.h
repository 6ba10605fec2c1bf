// Moving a call's tokens into and out of a CUDA graph's tensors, which a replayed layer does at each call.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace mmops {

// Adds `Port`, `Memory`, `Input`, `load` and `read` to the module. `_calls.pyi` has their signatures.
void define_ports(py::module_ module);

}  // namespace mmops
