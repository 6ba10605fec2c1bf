#include "ops/core/precompiled.h"

#include "ops/layers/dense_product.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "ops/core/autograd.h"

namespace mmops {
namespace {

constexpr int64_t kStepTerms = 64;
// Both leave a margin of more than 2. Where terms were lost on an H100 with CUDA 13.0, the sum had at least
// 1,280 terms for each split, and the result at most 103 elements for each term.
constexpr int64_t kLeastSplitTerms = 512, kMostElementsPerTerm = 256;

const Call<Tensor(In a, In b, OptionalIn bias)> dense_product_op{"_dense_product"};

c10::SymDimVector shape_of_product(In a, In b) {
  c10::SymDimVector shape(a.sym_sizes());
  shape.back() = b.sym_size(1);
  return shape;
}

// See Note [Lost terms]. It adds no guard on a symbolic size, and is then true unless that is ruled out.
bool may_lose_terms(In a, In b) {
  if (a.element_size() != 2) return false;
  const SymInt terms = b.sym_size(0), last = terms % kStepTerms;
  const SymInt elements = c10::multiply_integers(shape_of_product(a, b));
  return !TORCH_STATICALLY_KNOWN_TRUE(last.sym_eq(0)) &&
         !TORCH_STATICALLY_KNOWN_TRUE(terms.sym_lt(last * kLeastSplitTerms)) &&
         !TORCH_STATICALLY_KNOWN_TRUE(elements.sym_gt(terms * kMostElementsPerTerm));
}

// Calls `f` with the factors of one or two products, whose sum is a @ b.
template <class F>
void for_each_part(In a, In b, F f) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!may_lose_terms(a, b)) return f(a, b);
  const int64_t last = b.size(0) % kStepTerms, whole = b.size(0) - last;
  f(a.narrow(1, whole, last), b.narrow(0, whole, last));
  f(a.narrow(1, 0, whole), b.narrow(0, 0, whole));
}

// In the ops that `F.linear` calls, which selective checkpointing and counters of operations look for.
Tensor product_in_aten(In a, In b, In bias) {
  Tensor sum;
  for_each_part(as_matrix(a), b, [&](In a, In b) {
    if (!sum.defined())
      sum = bias.defined() ? bias.addmm(a, b) : a.mm(b);
    else  // a dispatch mode may have kept the first product
      sum = at::isTensorSubclassLike(sum) ? sum.addmm(a, b) : sum.addmm_(a, b);
  });
  return a.dim() == 2 ? sum : at::_unsafe_view_symint(sum, shape_of_product(a, b));
}

// Whether the sizes at hand do not settle how to multiply: they are symbolic, or vmap will add to them, or
// autograd will make other products of them.
bool is_undecided(In a, In b, In bias) {
  constexpr c10::DispatchKeySet kBatched({c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched});
  const auto is_symbolic = [](In tensor) { return !c10::asIntArrayRefSlowOpt(tensor.sym_sizes()); };
  return a.element_size() == 2 &&
         (is_differentiated({a, b, bias}) || (a.key_set() | b.key_set()).has_any(kBatched) ||
          ((is_symbolic(a) || is_symbolic(b)) && may_lose_terms(a, b)));
}

Tensor dense_product_shape(In a, In b, OptionalIn bias) {
  const Op op("_dense_product", {"a", a});
  op.check_real({"a", a});
  op.check_dim({"a", a}, 1);
  op.check_device({"b", b});
  op.check_same_dtype({"b", b}, {"a", a});
  op.check_dim({"b", b}, 2, 2);
  op.check_shape({"b", b}, {a.sym_size(-1), b.sym_size(1)}, "a row for each column of a");
  if (given(bias)) op.check_shape({"bias", *bias}, b.sym_size(1), "an entry for each column of b");
  return op.empty(shape_of_product(a, b), a.scalar_type());
}

Tensor dense_product_kernel(In a, In b, OptionalIn bias) {
  const Tensor out = dense_product_shape(a, b, bias);
  multiply_into(as_matrix(out), as_matrix(a), b, value_of(bias));
  return out;
}

Tensor dense_product_autograd(In a, In b, OptionalIn optional_bias) {
  const Tensor bias = value_of(optional_bias), out = below_autograd(dense_product_op, a, b, optional_bias);
  if (History history{"MmopsDenseProductBackward", {a, b, bias}})
    history.record(out, {{saved_for(b, a), saved_for(a, b)}}, [](const Backward& backward) -> Tensors {
      const auto [a, b] = backward.tensors<2>();
      const Tensor& grad = backward.grad();
      return {backward.needs[0] ? dense_product(grad, b.t()) : Tensor(),
              backward.needs[1] ? dense_product(as_matrix(a).t(), as_matrix(grad)) : Tensor(),
              backward.needs[2] ? as_matrix(grad).sum(0) : Tensor()};
    });
  if (has_tangent({a, b, bias})) {
    const Tensor sum = bilinear_tangent(a, b, [](In a, In b) { return dense_product(a, b); });
    set_tangent(out, has_tangent(bias) ? sum.add(tangent(bias)) : sum);
  }
  return out;
}

}  // namespace

Tensor as_matrix(In tensor) {
  if (tensor.dim() == 2) return tensor;
  const SymIntArrayRef sizes = tensor.sym_sizes();
  return tensor.reshape_symint({c10::multiply_integers(sizes.slice(0, sizes.size() - 1)), sizes.back()});
}

Tensor dense_product(In a, In b, In bias) {
  return is_undecided(a, b, bias) ? dense_product_op(a, b, bias) : product_in_aten(a, b, bias);
}

Tensor plus_product(Tensor sum, In a, In b) {
  if (is_undecided(a, b, sum)) return sum.add(dense_product_op(a, b, {}));
  if (at::areAnyTensorSubclassLike({sum, a, b}) || is_differentiated({sum, a, b}))
    return product_in_aten(a, b, as_matrix(sum));
  add_product(as_matrix(sum), as_matrix(a), b);
  return sum;
}

std::optional<Tensor> product_with_gelu(In a, In b, In bias) {
  // Under `torch.func`, an outer transform may differentiate what the innermost one does not.
  constexpr c10::DispatchKeySet kWrapped({c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched,
                                          c10::DispatchKey::FuncTorchGradWrapper});
  const bool is_wrapped = (a.key_set() | b.key_set() | bias.key_set()).has_any(kWrapped);
  if (!a.is_cuda() || a.element_size() != 2 || is_wrapped || is_differentiated({a, b, bias}) ||
      may_lose_terms(a, b))
    return std::nullopt;
  const Tensor out = at::_addmm_activation(bias, as_matrix(a), b, 1, 1, /*use_gelu=*/true);
  return at::_unsafe_view_symint(out, shape_of_product(a, b));
}

void multiply_into(Tensor out, In a, In b, In bias) {
  Tensor sum = bias;
  for_each_part(
      a, b, [&](In a, In b) { sum = sum.defined() ? at::addmm_out(out, sum, a, b) : at::mm_out(out, a, b); });
}

// Only cuBLAS has a product with a wider result: on the CPU it is rounded before it is added.
void add_product(Tensor sum, In a, In b) {
  for_each_part(a, b, [&](In a, In b) {
    if (sum.scalar_type() == a.scalar_type())
      sum.addmm_(a, b);
    else if (sum.is_cuda())
      at::addmm_out(sum, sum, a, b, sum.scalar_type());
    else
      sum.add_(a.mm(b));
  });
}

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<dense_product_shape, dense_product_kernel, dense_product_autograd>(
      library, "_dense_product(Tensor a, Tensor b, Tensor? bias) -> Tensor");
}

}  // namespace mmops
