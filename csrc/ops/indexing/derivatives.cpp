#include "ops/core/precompiled.h"

#include "ops/core/autograd.h"
#include "ops/indexing/ops.h"

namespace mmops {
namespace {

// Saves the indices, and as sizes their dimensions followed by `shape`.
Saved save(at::TensorList indices, at::IntArrayRef dims, SymIntArrayRef shape) {
  Saved saved{indices.vec(), {dims.begin(), dims.end()}};
  saved.sizes.insert(saved.sizes.end(), shape.begin(), shape.end());
  return saved;
}

std::vector<int64_t> saved_dims(const Backward& b) {
  return c10::fmap(SymIntArrayRef(b.saved.sizes).slice(0, b.saved.tensors.size()),
                   [](const SymInt& dim) { return dim.guard_int(__FILE__, __LINE__); });
}

SymIntArrayRef saved_shape(const Backward& b) {
  return SymIntArrayRef(b.saved.sizes).slice(b.saved.tensors.size());
}

// Among duplicates every value gets the gradient, as in PyTorch, although only one was written.
template <bool kAccumulate>
Tensors put_backward(const Backward& b) {
  const std::vector<int64_t> dims = saved_dims(b);
  Tensors grads(2);
  if (b.needs[0])
    grads[0] = kAccumulate ? b.grad()
                           : ops::put(b.grad(), b.saved.tensors, dims, b.grad().new_zeros({}), false, false);
  if (b.needs[1]) grads[1] = ops::take(b.grad(), b.saved.tensors, dims, saved_shape(b));
  return grads;
}

const char* put_name(bool accumulate) {
  return accumulate ? "MmopsIndexAddBackward" : "MmopsIndexPutBackward";
}

void record_put(History& history, In out, at::TensorList indices, at::IntArrayRef dims, In values,
                bool accumulate) {
  history.record(out, save(indices, dims, values.sym_sizes()),
                 accumulate ? put_backward<true> : put_backward<false>);
}

Tensor put(In x, at::TensorList indices, at::IntArrayRef dims, In values, bool accumulate,
           bool allow_atomics) {
  const Tensor out = below_autograd(ops::put, x, indices, dims, values, accumulate, allow_atomics);
  if (History history{put_name(accumulate), {x, values}})
    record_put(history, out, indices, dims, values, accumulate);
  if (has_tangent({x, values}))
    set_tangent(out, ops::put(tangent(x), indices, dims, tangent(values), accumulate, allow_atomics));
  return out;
}

void put_in_place(In x, at::TensorList indices, at::IntArrayRef dims, In values, bool accumulate,
                  bool allow_atomics) {
  History history = History::in_place(put_name(accumulate), {x, values});
  below_autograd(ops::put_, x, indices, dims, values, accumulate, allow_atomics);
  if (history) record_put(history, x, indices, dims, values, accumulate);
  if (has_tangent({x, values}))
    ops::put_(writable_tangent(x, values), indices, dims, tangent(values), accumulate, allow_atomics);
}

Tensor take(In x, at::TensorList indices, at::IntArrayRef dims, SymIntArrayRef shape) {
  const Tensor values = below_autograd(ops::take, x, indices, dims, shape);
  if (History history{"MmopsIndexTakeBackward", x})
    history.record(values, save(indices, dims, x.sym_sizes()), [](const Backward& b) -> Tensors {
      return {ops::put(broadcast_zeros(b.grad(), saved_shape(b)), b.saved.tensors, saved_dims(b), b.grad(),
                       true, false)};
    });
  if (has_tangent(x)) set_tangent(values, ops::take(tangent(x), indices, dims, shape));
  return values;
}

}  // namespace

TORCH_LIBRARY_IMPL(mmops, Autograd, library) {
  library.impl("_put", put);
  library.impl("_put_", put_in_place);
  library.impl("_take", take);
}

}  // namespace mmops
