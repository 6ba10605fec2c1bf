// `torch::autograd::Node` is an internal API, and this is the only file that uses it. The public
// `autograd::Function` raises under `torch.func`, and Python's `register_autograd` gives zero tangents.
#include "ops/core/precompiled.h"

#include "ops/core/autograd.h"

#include <ATen/ops/real.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

namespace mmops {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;

constexpr int kForwardLevel = 0;  // the only one: torch.func nests by wrapping tensors

Tensors run(BackwardFn function, const Backward& backward) {
  const bool any =
      std::any_of(backward.grads.begin(), backward.grads.end(), [](In g) { return g.defined(); });
  return any ? function(backward) : Tensors(backward.needs.size());
}

class BackwardNode final : public autograd::Node {
 public:
  BackwardNode(const char* name, BackwardFn backward) : name_(name), backward_(backward) {}

  // An output is saved without its history, which holds this node: that would be a cycle.
  void save(Saved saved, at::TensorList outputs = {}) {
    sizes_ = std::move(saved.sizes);
    scalars_ = std::move(saved.scalars);
    tensors_.reserve(saved.tensors.size());
    for (const Tensor& tensor : saved.tensors) {
      are_outputs_.push_back(
          std::any_of(outputs.begin(), outputs.end(), [&](In out) { return out.is_same(tensor); }));
      tensors_.emplace_back(tensor, are_outputs_.back());
    }
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& tensor : tensors_) tensor.reset_data();
  }

  Tensors apply(Tensors&& grads) override { return run(backward_, {grads, unpack(), needs()}); }

  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    args.collect(name());
    for (size_t i = 0; i < tensors_.size(); ++i) args.collect(tensors_[i], are_outputs_[i]);
    args.collect(sizes_);
    args.collect(scalars_);
    for (const bool needed : needs()) args.collect(needed);
  }

  // Compiled autograd calls the backward as a function of the saved values, with proxies swapped in for them.
  Tensors apply_with_saved(const Tensors& grads, compiled::SwapSavedVariables& swap) override {
    swap.before(tensors_);
    swap.before(sizes_);
    const Saved saved = unpack();
    compiled::PackedArgs packed;
    packed.pack(saved.tensors);
    packed.pack(saved.sizes);
    const auto function = [backward = backward_, needs = needs(), scalars = scalars_](const Tensors& grads,
                                                                                      const auto& values) {
      compiled::PackedArgs args(values);
      return run(backward,
                 {grads, {args.unpack<Tensors>(), args.unpack<std::vector<SymInt>>(), scalars}, needs});
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string bound =
        compiler->bind_function(swap.get_py_compiler(), name(), function,
                                {compiled::IValuePacker<Tensors>::packed_type(),
                                 compiled::IValuePacker<std::vector<SymInt>>::packed_type()},
                                /*is_custom_function=*/true, /*is_traceable=*/true);
    using Metadata = compiled::IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>;
    Tensors results =
        compiler->call_function(swap.get_py_compiler(), "apply_functional", bound, grads, packed.vec(),
                                Metadata::pack(compiled::get_input_metadata(next_edges())));
    swap.after(tensors_);
    swap.after(sizes_);
    return results;
  }

 private:
  Saved unpack() {
    const std::lock_guard lock(mutex_);
    Saved saved{{}, sizes_, scalars_};
    for (size_t i = 0; i < tensors_.size(); ++i)
      saved.tensors.push_back(tensors_[i].unpack(are_outputs_[i] ? getptr() : nullptr));
    return saved;
  }

  std::vector<bool> needs() const {
    std::vector<bool> needs(num_outputs());
    for (size_t i = 0; i < needs.size(); ++i) needs[i] = task_should_compute_output(i);
    return needs;
  }

  const char* name_;
  BackwardFn backward_;
  std::vector<autograd::SavedVariable> tensors_;
  c10::SmallVector<bool, 8> are_outputs_;
  std::vector<SymInt> sizes_;
  std::vector<double> scalars_;
};

// Nodes are held by shared_ptr in torch 2.11, and by intrusive_ptr in later releases.
template <class Pointer = decltype(autograd::Edge::function), class Node = BackwardNode>
auto make_node(const char* name, BackwardFn backward) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>)
    return std::shared_ptr<Node>(new Node(name, backward), [](auto* node) { deleteNode(node); });
  else
    return c10::make_intrusive<Node>(name, backward);
}

}  // namespace

struct History::Edges {
  autograd::edge_list list;
};

History::History(const char* name, at::TensorList inputs, bool in_place) : name_(name), in_place_(in_place) {
  if (!autograd::compute_requires_grad(inputs)) return;
  if (in_place && inputs[0].defined()) autograd::check_inplace(inputs[0], /*requires_grad=*/true);
  edges_.reset(new Edges{autograd::collect_next_edges(inputs)});
}

History::History(const char* name, at::TensorList inputs) : History(name, inputs, /*in_place=*/false) {}

History History::in_place(const char* name, at::TensorList inputs) {
  return {name, inputs, /*in_place=*/true};
}

History::~History() = default;

void History::record(at::TensorList outputs, Saved saved, BackwardFn backward) {
  const auto node = make_node(name_, backward);
  node->set_next_edges(std::move(edges_->list));
  if (in_place_) {
    node->save(std::move(saved));
    return void(autograd::rebase_history(outputs[0], node));
  }
  for (const Tensor& output : outputs) autograd::set_history(output, node);
  node->save(std::move(saved), outputs);
}

Tensor History::record_before(Saved saved, BackwardFn backward, c10::function_ref<Tensor()> compute) {
  const auto node = make_node(name_, backward);
  node->save(std::move(saved));
  node->set_next_edges(std::move(edges_->list));
  const at::AutoDispatchBelowADInplaceOrView guard;
  const Tensor output = compute();
  autograd::set_history(output, node);
  return output;
}

bool is_differentiated(at::TensorList tensors) {
  return autograd::compute_requires_grad(tensors) || has_tangent(tensors);
}

Tensor as_gradient_of(In weights, In dots) {
  return (dots.is_complex() && !weights.is_complex() ? at::real(dots) : dots).to(weights.scalar_type());
}

Tensor broadcast_zeros(In model, SymIntArrayRef shape) { return model.new_zeros({}).expand_symint(shape); }

bool has_tangent(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](In tensor) { return tensor.defined() && tensor._fw_grad(kForwardLevel).defined(); });
}

Tensor primal(In tensor) { return has_tangent(tensor) ? tensor._fw_primal(kForwardLevel) : tensor; }

Tensor tangent(In tensor) {
  return has_tangent(tensor) ? tensor._fw_grad(kForwardLevel) : broadcast_zeros(tensor, tensor.sym_sizes());
}

Tensor writable_tangent(In tensor, at::TensorList sources) {
  if (!has_tangent(tensor)) {
    Tensor zero = tensor.new_zeros({});
    for (const Tensor& source : sources) zero = zero.add(tangent(source).new_zeros({}));
    tensor._set_fw_grad(zero.new_zeros_symint(tensor.sym_sizes()), kForwardLevel, /*is_inplace_op=*/true);
  }
  return tensor._fw_grad(kForwardLevel);
}

void set_tangent(In output, In tangent) {
  output._set_fw_grad(tangent, kForwardLevel, /*is_inplace_op=*/false);
}

}  // namespace mmops
