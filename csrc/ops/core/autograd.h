// One autograd node for every op: it saves what the op's Autograd kernel gives it, and calls its backward.
//
// An op that moves or sums is linear in its data, or bilinear. Its gradient is then its adjoint op and its
// tangent is the op itself, so a derivative is a few lines, and higher orders follow by themselves.
//
// Note [Nonlinear derivatives]
// An op that computes has a fused backward: a private op with no derivative of its own. When that backward is
// itself differentiated, as `is_differentiated` tells, its Autograd kernel computes it with ATen's ops
// instead. In forward mode the op itself is computed with ATen's ops likewise.
#pragma once

#include "ops/core/registry.h"

namespace mmops {

using Tensors = std::vector<Tensor>;

// What a backward needs from its forward. Tensors may be undefined, and may be its outputs.
struct Saved {
  Tensors tensors;
  std::vector<SymInt> sizes;  // and any other integers, such as dimensions and flags
  std::vector<double> scalars;
};

// What an op's backward is given.
struct Backward {
  const Tensors& grads;  // one for each output: some may be undefined, but not all
  Saved saved;
  std::vector<bool> needs;  // which inputs want a gradient

  const Tensor& grad() const { return grads[0]; }
  const SymInt& size() const { return saved.sizes[0]; }

  int64_t integer(size_t i) const { return saved.sizes[i].guard_int(__FILE__, __LINE__); }

  // The saved tensors, for a structured binding.
  template <size_t kCount>
  std::array<Tensor, kCount> tensors() const {
    std::array<Tensor, kCount> tensors;
    std::copy_n(saved.tensors.begin(), kCount, tensors.begin());
    return tensors;
  }
};

// Returns a gradient for each input, which may be undefined if it is not needed.
using BackwardFn = Tensors (*)(const Backward&);

// The gradient history of one call. It is false, and costs nothing, if no input requires a gradient.
// Compiled autograd caches by name, so a name must stand for one backward.
class History {
 public:
  History(const char* name, at::TensorList inputs);
  ~History();

  // For an op that writes to inputs[0]. Make it before the write: it refuses what autograd cannot track.
  static History in_place(const char* name, at::TensorList inputs);

  explicit operator bool() const { return edges_ != nullptr; }

  void record(at::TensorList outputs, Saved saved, BackwardFn backward);
  // For a costly op, which `compute` runs below autograd. A checkpoint's recomputation stops at the last
  // save.
  Tensor record_before(Saved saved, BackwardFn backward, c10::function_ref<Tensor()> compute);

 private:
  struct Edges;

  History(const char* name, at::TensorList inputs, bool in_place);

  const char* name_;
  bool in_place_;
  std::unique_ptr<Edges> edges_;
};

// Runs an op's kernel from its Autograd kernel.
template <class Result, class... Params, class... Args>
Result below_autograd(const Call<Result(Params...)>& op, Args&&... args) {
  if constexpr (std::is_void_v<Result>) {
    const at::AutoDispatchBelowAutograd guard;  // in place: versions must still be bumped
    op(std::forward<Args>(args)...);
  } else {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return op(std::forward<Args>(args)...);
  }
}

inline Tensor value_of(OptionalIn tensor) { return tensor.value_or(Tensor()); }
inline Tensor conj_of(In tensor) { return tensor.defined() ? tensor.conj() : tensor; }

// `tensor` if `other` will want a gradient. A bilinear op saves each factor only for the other's sake.
inline Tensor saved_for(In other, In tensor) {
  return other.defined() && other.requires_grad() ? tensor : Tensor();
}

// A dot product, in the dtype of the weights whose gradient it is.
Tensor as_gradient_of(In weights, In dots);

// Zeros that take no memory.
Tensor broadcast_zeros(In model, SymIntArrayRef shape);

// Whether a result of `tensors` will be differentiated, in either mode.
bool is_differentiated(at::TensorList tensors);

// Forward mode.
bool has_tangent(at::TensorList tensors);
Tensor primal(In tensor);
Tensor tangent(In tensor);  // zeros if it has none
// The tangent of a tensor that is written in one call with `sources`. If it has none it is given zeros, which
// are batched if the sources' tangents are.
Tensor writable_tangent(In tensor, at::TensorList sources);
void set_tangent(In output, In tangent);

// The tangent of `out = f(a, b)`, for an f that is linear in each. `b` may be undefined.
template <class F>
Tensor bilinear_tangent(In a, In b, F f) {
  if (!has_tangent(b)) return f(tangent(a), b);
  const Tensor from_b = f(primal(a), tangent(b));
  return has_tangent(a) ? from_b.add(f(tangent(a), primal(b))) : from_b;
}

}  // namespace mmops
