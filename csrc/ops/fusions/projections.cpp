// Linear layers with a leaner backward than autograd's. Both ops are composites of ATen's products.
//
// _projections applies several layers to one input. Each product of its backward adds into the input's
// gradient, where autograd would add them up afterwards. _gelu_projection is a layer and its GELU, whose
// backward sums the bias's gradient as it goes. If there is to be no backward, the GELU may be an epilogue.
#include "ops/core/precompiled.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "ops/core/autocast.h"
#include "ops/fusions/column_sums.h"
#include "ops/layers/dense_product.h"

namespace mmops {
namespace projections {

using Biases = c10::List<OptionalTensor>;
using Gradients = std::tuple<Tensor, Tensor>;  // of the GELU's input, and their sums down the columns

const Call<Gradients(In grad, In x, bool is_tanh)> gelu_backward_op{"_gelu_backward"};

void check_layer(const Op& op, In x, In weight, In bias) {
  op.check_real({"x", x});
  op.check_dim({"x", x}, 1);
  op.check_device({"weight", weight});
  op.check_same_dtype({"weight", weight}, {"x", x});
  op.check_dim({"weight", weight}, 2, 2);
  op.check_shape({"weight", weight}, {weight.sym_size(0), x.sym_size(-1)}, "a column for each channel of x");
  if (!bias.defined()) return;
  op.check_device({"bias", bias});
  op.check_same_dtype({"bias", bias}, {"x", x});
  op.check_shape({"bias", bias}, weight.sym_size(0), "an entry for each row of weight");
}

Tensor project(In x, In weight, In bias) { return dense_product(x, weight.t(), bias); }

Tensor weight_gradient(In grad, In x) { return dense_product(as_matrix(grad).t(), as_matrix(x)); }

// The inputs are x, and then each layer's weight and bias. It has saved x and the weights.
Tensors gradients_of(const Backward& b) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensors grads(b.needs.size());
  for (size_t layer = 0; layer < b.grads.size(); ++layer) {
    if (!b.grads[layer].defined()) continue;
    const Tensor grad = b.grads[layer].contiguous();
    const size_t weight = 1 + 2 * layer, bias = weight + 1;
    // The sums come first, while the gradient is likely still in L2.
    if (b.needs[bias]) grads[bias] = ops::column_sums(grad);
    if (In factor = b.saved.tensors[1 + layer]; b.needs[0])
      grads[0] = grads[0].defined() ? plus_product(grads[0], grad, factor) : dense_product(grad, factor);
    if (b.needs[weight]) grads[weight] = weight_gradient(grad, b.saved.tensors[0]);
  }
  return grads;
}

Tensors projections(In x, at::TensorList weights, const Biases& biases) {
  const Op op("_projections", {"x", x});
  TORCH_CHECK(!weights.empty() && weights.size() == biases.size(), op,
              "expected some weights, and as many biases, but got ", weights.size(), " and ", biases.size());
  Tensors inputs{x}, saved(1);
  for (size_t layer = 0; layer < weights.size(); ++layer) {
    inputs.insert(inputs.end(), {weights[layer], value_of(biases.get(layer))});
    check_layer(op, x, weights[layer], inputs.back());
    saved.push_back(saved_for(x, weights[layer]));
    if (weights[layer].requires_grad()) saved[0] = x;
  }
  const auto compute = [&] {
    Tensors outs;
    for (size_t weight = 1; weight < inputs.size(); weight += 2)
      outs.push_back(project(x, inputs[weight], inputs[weight + 1]));
    return outs;
  };
  History history{"MmopsProjectionsBackward", inputs};
  if (!history || has_tangent(inputs)) return compute();
  if (weights.size() == 1)  // it may be the last op of a checkpoint
    return {history.record_before({saved}, gradients_of, [&] { return without_history(compute)[0]; })};
  const Tensors outs = without_history(compute);
  history.record(outs, {saved}, gradients_of);
  return outs;
}

const char* approximation(bool is_tanh) { return is_tanh ? "tanh" : "none"; }

Gradients gelu_backward_shape(In grad, In x, bool) {
  const Op op("_gelu_backward", {"x", x});
  op.check_real({"x", x});
  op.check_dim({"x", x}, 1);
  op.check_same_rows({"grad", grad}, {"x", x}, 0, 0);
  return {op.empty(x.sym_sizes(), x.scalar_type()), op.empty(x.sym_size(-1), x.scalar_type())};
}

Gradients composed_gelu_backward(In grad, In x, bool is_tanh) {
  const Tensor x_grad = at::gelu_backward(grad, x, approximation(is_tanh)).contiguous();
  return {x_grad, ops::column_sums(x_grad)};
}

Gradients gelu_backward(In grad, In x, bool is_tanh) {
  const auto [x_grad, sums] = gelu_backward_shape(grad, x, is_tanh);
  const auto run = is_tanh ? run_column_pass<ActivationBackwardStep<Activation::kGeluTanh>>
                           : run_column_pass<ActivationBackwardStep<Activation::kGelu>>;
  if (run({"_gelu_backward", {"x", x}}, {&x_grad, &grad, &x}, sums)) return {x_grad, sums};
  return composed_gelu_backward(grad, x, is_tanh);
}

Gradients gelu_backward_autograd(In grad, In x, bool is_tanh) {
  return is_differentiated({grad, x}) ? composed_gelu_backward(grad, x, is_tanh)
                                      : below_autograd(gelu_backward_op, grad, x, is_tanh);
}

Tensors gelu_gradients_of(const Backward& b) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto [x, weight, bias, kept] = b.tensors<4>();
  // What was kept has no history, which a second derivative needs.
  const Tensor projected = is_differentiated({x, weight, bias}) ? project(x, weight, bias) : kept;
  const auto [grad, bias_grad] = gelu_backward_op(b.grad(), projected, b.integer(0));
  return {b.needs[0] ? dense_product(grad, weight) : Tensor(),
          b.needs[1] ? weight_gradient(grad, x) : Tensor(), b.needs[2] ? bias_grad : Tensor()};
}

Tensor gelu_projection(In x, In weight, In bias, bool is_tanh) {
  check_layer({"_gelu_projection", {"x", x}}, x, weight, bias);
  if (is_tanh)
    if (std::optional<Tensor> out = product_with_gelu(x, weight.t(), bias)) return *std::move(out);
  Tensor projected;
  const auto compute = [&] { return at::gelu(projected = project(x, weight, bias), approximation(is_tanh)); };
  History history{"MmopsGeluProjectionBackward", {x, weight, bias}};
  if (!history || has_tangent({x, weight, bias})) return compute();
  const Tensor out = without_history(compute);
  history.record(out, {{x, weight, bias, projected}, {int64_t(is_tanh)}}, gelu_gradients_of);
  return out;
}

}  // namespace projections

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_composite<projections::projections>(
      library, "_projections(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]");
  follow_autocast(library, "_projections");
  define_composite<projections::gelu_projection>(
      library, "_gelu_projection(Tensor x, Tensor weight, Tensor bias, bool is_tanh) -> Tensor");
  follow_autocast(library, "_gelu_projection");
  define<projections::gelu_backward_shape, projections::gelu_backward, projections::gelu_backward_autograd>(
      library, "_gelu_backward(Tensor grad, Tensor x, bool is_tanh) -> (Tensor, Tensor)");
}

}  // namespace mmops
