#include "python/ports.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/Exceptions.h>

namespace mmops {
namespace {

using at::Tensor;
using OptionalTensors = std::vector<std::optional<Tensor>>;

// A call's tokens, as `[rows, columns]`.
struct Tokens {
  int64_t rows, columns;
};

// Where some elements lie in a tensor's memory, from its first one.
struct Window {
  c10::DimVector sizes, strides;

  bool operator==(const Window& other) const { return sizes == other.sizes && strides == other.strides; }
};

// One of a graph's tensors, which has room for filler.
struct Port {
  Tensor filled;
  // A letter for each dimension: 'r' if it has the tokens' rows, 'c' if it has their columns, and '.' if not.
  std::string axes;
  bool is_flat;  // the caller has the rows and the columns as one dimension
  bool is_lent;  // a result that its reader copies, so that `read` need not

  // Of what is not filler. If the graph has one row where the call has several, those lie end to end.
  Window window(Tokens tokens) const {
    Window real{c10::DimVector(filled.sizes()), c10::DimVector(filled.strides())};
    for (size_t dim = 0; dim < axes.size(); ++dim) {
      if (axes[dim] == 'c') real.sizes[dim] = tokens.columns;
      if (axes[dim] != 'r') continue;
      if (tokens.rows > real.sizes[dim]) real.strides[dim] = tokens.columns * filled.stride(axes.find('c'));
      real.sizes[dim] = tokens.rows;
    }
    return real;
  }

  Tensor view(const Window& window) const { return filled.as_strided(window.sizes, window.strides); }
};

// What some inputs share, and what was last put there.
struct Memory {
  Tensor flat;

  // Of the first `filled` elements, all but the window's hold `filler`.
  int64_t filled = 0, filler = 0;
  Window window;
  Tensor real_part;

  // What the window holds: zeros, or a version of a tensor, or neither.
  bool has_zeros = false;
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> source;
  int64_t version = 0;

  bool has(const Tensor& tensor) const {
    return source && source->_unsafe_get_target() == tensor.unsafeGetTensorImpl() &&
           version == tensor._version();
  }
};

// A port that a graph reads.
struct Input {
  Memory* memory;
  Port port;
  std::optional<int64_t>
      filler;            // without one it takes offsets, and adds empty sequences after the last token
  bool trusts_versions;  // a tensor that it has just had, and that counts no write since, is not copied

  // Copies `source` in, or zeros if there is none, and sets the filler whatever an earlier call left there.
  void load(const std::optional<Tensor>& source, Tokens tokens) const {
    Window window = port.window(tokens);
    if (!filler) window.sizes = source.value().sizes();
    arrange(std::move(window), filler.value_or(tokens.rows * tokens.columns));

    const bool is_known = source && trusts_versions && !source->is_inference();  // which counts no writes
    if (source ? is_known && memory->has(*source) : memory->has_zeros) return;
    memory->has_zeros = false, memory->source.reset();
    const Tensor& real_part = memory->real_part;
    if (!source)
      real_part.zero_(), memory->has_zeros = true;
    else
      real_part.copy_(port.is_flat ? source->reshape(real_part.sizes()) : *source);
    if (is_known) memory->source.emplace(source->getIntrusivePtr()), memory->version = source->_version();
  }

  void arrange(Window window, int64_t filler) const {
    if (memory->filled == port.filled.numel() && memory->filler == filler && memory->window == window) return;
    port.filled.fill_(filler);
    *memory = {memory->flat, port.filled.numel(), filler, window, port.view(window)};
  }
};

void load(const std::vector<const Input*>& inputs, const OptionalTensors& sources, int64_t rows,
          int64_t columns) {
  const at::AutoDispatchBelowADInplaceOrView no_history;
  for (size_t i = 0; i < inputs.size(); ++i)
    if (inputs[i]) inputs[i]->load(i < sources.size() ? sources[i] : std::nullopt, {rows, columns});
}

OptionalTensors read(const std::vector<const Port*>& ports, int64_t rows, int64_t columns) {
  const at::AutoDispatchBelowADInplaceOrView no_history;
  OptionalTensors results(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    if (const Port* port = ports[i]) {
      const Tensor real_part = port->view(port->window({rows, columns}));
      const Tensor result = port->is_lent ? real_part : real_part.clone(at::MemoryFormat::Contiguous);
      results[i] = port->is_flat ? result.flatten(0, 1) : result;
    }
  }
  return results;
}

Tensor real_part(const Port& port, int64_t rows, int64_t columns) {
  return port.view(port.window({rows, columns}));
}

}  // namespace

void define_ports(py::module_ module) {
  py::class_<Port>(module, "Port", py::module_local())
      .def(py::init<Tensor, std::string, bool, bool>())
      .def("real_part", torch::wrap_pybind_function(&real_part));
  py::class_<Memory>(module, "Memory", py::module_local())
      .def(py::init<Tensor>())
      .def_readonly("flat", &Memory::flat);
  py::class_<Input>(module, "Input", py::module_local())
      .def(py::init<Memory*, Port, std::optional<int64_t>, bool>(), py::keep_alive<1, 2>());
  module.def("load", torch::wrap_pybind_function_no_gil(&load));
  module.def("read", torch::wrap_pybind_function_no_gil(&read));
}

}  // namespace mmops
