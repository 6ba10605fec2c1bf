// The private op for the linear layers of a step of `generate`, with the work on either side of them.
#include "ops/core/precompiled.h"

#include <ATen/ops/linear.h>

#include "common/decoding/thin_linear.h"
#include "ops/decoding/shared.h"
#include "ops/layers/ops.h"

namespace mmops::decoding {
namespace {

using OptionalTensors = const c10::List<OptionalTensor>&;

struct Layer {
  Tensor weight;
  OptionalTensor bias, a, b;
  double scale;

  int64_t width() const { return weight.size(0); }
  int64_t rank() const { return given(a) ? a->size(0) : 0; }

  bool fits_the_kernel(In x) const {
    const auto dtype = given(a) && a->scalar_type() == at::kFloat ? at::kFloat : x.scalar_type();
    const bool is_small = width() * std::max<int64_t>(rank(), 2 * ThinLinear::kMostRows) < INT32_MAX;
    const bool has_vectors = x.size(0) <= ThinLinear::kFewRows || width() % 4 == 0;
    return is_small && has_vectors && is_plain(weight, x, {width(), x.size(1)}) &&
           (!given(bias) || is_plain(*bias, x, {width()})) &&
           (!given(a) || (is_plain(*a, x, {rank(), x.size(1)}, dtype) &&
                          is_plain(b.value(), x, {width(), rank()}, dtype)));
  }

  Tensor composed(In x) const {
    const Tensor base = at::linear(x, weight, bias);
    if (!given(a)) return base;
    return base.add(at::linear(at::linear(x.to(a->scalar_type()), *a), b.value()), scale).to(x.scalar_type());
  }
};

// Returns each layer's result for `x`, which is `[rows, depth]`, or for its RMSNorm if that has a weight.
// With an activation, two layers make one gated result. A residual is added to the one result.
Tensors thin_linear(In x, at::TensorList weights, OptionalTensors biases, OptionalTensors a,
                    OptionalTensors b, at::ArrayRef<double> scales, OptionalIn norm_weight, double eps,
                    double offset, std::optional<std::string_view> activation, OptionalIn residual) {
  const Op op("_thin_linear", {"x", x});
  op.check_dim({"x", x}, 2, 2);
  const size_t count = weights.size(), results = activation ? 1 : count;
  for (const size_t size : {biases.size(), a.size(), b.size(), scales.size()})
    TORCH_CHECK(size == count, op, "expected each list to have an entry for each of the ", count, " weights");
  TORCH_CHECK(!activation || (count == 2 && weights[0].sizes() == weights[1].sizes()), op,
              "expected a gate to have two weights of one shape");
  TORCH_CHECK(!given(residual) || results == 1, op, "expected one result, to add the residual to");
  std::vector<Layer> layers;
  for (size_t i = 0; i < count; ++i) layers.push_back({weights[i], biases[i], a[i], b[i], scales[i]});

  const Backend backend = op.open();
  const int64_t rows = x.size(0), depth = x.size(1);
  const bool is_thin =
      0 < rows && rows <= ThinLinear::most_rows(backend.gpu()) && count <= ThinLinear::kMostLayers;
  const bool has_vectors = x.is_floating_point() && x.element_size() == 2 && 0 < depth && depth % 8 == 0 &&
                           depth < INT32_MAX / (2 * ThinLinear::kMostRows) && is_plain(x, x, x.sizes());
  const bool fits =
      is_thin && has_vectors &&
      std::all_of(layers.begin(), layers.end(), [&](auto& layer) { return layer.fits_the_kernel(x); }) &&
      (!given(residual) || is_plain(*residual, x, {rows, layers[0].width()}));
  const bool normalises = fits && given(norm_weight) && x.scalar_type() == at::kBFloat16 &&
                          is_plain(*norm_weight, x, {depth}) && (offset == 0 || offset == 1);
  const Tensor input = given(norm_weight) && !normalises ? rms_norm_op(x, norm_weight, eps, offset) : x;

  Tensors outs, lows;
  if (!fits) {
    for (const Layer& layer : layers) outs.push_back(layer.composed(input));
    if (activation) outs = {ops::gated_activation(outs[0], outs[1], *activation)};
    if (given(residual)) outs[0] = residual->add(outs[0]);
    return outs;
  }
  ThinLinear job{{data_of(input), int(rows), int(depth), dtype_of(x),
                  normalises ? data_of(*norm_weight) : nullptr, float(eps), offset == 1},
                 int(count)};
  for (const Layer& layer : layers) {
    ThinLayer& thin = job.layers[&layer - layers.data()];
    if (outs.size() < results) outs.push_back(op.empty({rows, layer.width()}, x.scalar_type()));
    thin = {data_of(layer.weight), data_or_null(layer.bias), data_of(outs.back()), int(layer.width()),
            int(layer.rank())};
    if (thin.rank == 0) continue;
    thin.a = data_of(*layer.a), thin.b = data_of(*layer.b);
    thin.is_adapter_float32 = layer.a->scalar_type() == at::kFloat;
    thin.scale = layer.scale;
    thin.low = lows.emplace_back(op.empty({rows, layer.rank()}, at::kFloat)).data_ptr<float>();
  }
  if (activation) job.is_gated = true, job.activation = parse_activation(op, *activation);
  job.residual = data_or_null(residual);
  backend.run_on_gpu(job);
  return outs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_for_inference<thin_linear>(
      library,
      "_thin_linear(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor?[] a, Tensor?[] b, float[] scales, "
      "Tensor? norm_weight=None, float eps=0.0, float offset=0.0, str? activation=None, Tensor? "
      "residual=None) "
      "-> Tensor[]");
}

}  // namespace mmops::decoding
