#include "ops/core/precompiled.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/where.h>

#include "ops/core/autograd.h"
#include "ops/segments/ops.h"

namespace mmops {

Tensor mean_weights(In weights, In offsets, at::ScalarType dtype) {
  const bool is_double = c10::toRealValueType(dtype) == at::kDouble;
  const Tensor wide = weights.to(is_double ? dtype : at::toOpMathType(weights.scalar_type()));
  const Tensor totals = ops::gather_rows(ops::segment_reduce(wide, offsets, {}, {}, "sum"),
                                         ops::segment_ids(offsets, weights.sym_size(0)));
  const Tensor is_zero = totals.eq(0);
  return at::where(is_zero, 0, wide.div(at::where(is_zero, 1, totals)));
}

namespace {

// `arange(end)`, of the same class as `like`: a DTensor does not mix with a plain tensor.
Tensor range_like(In like, const SymInt& end, at::ScalarType dtype) {
  return like.new_empty_symint(end, like.options().dtype(dtype)).fill_(1).cumsum(0, dtype).sub(1);
}

// `flatten(0, dims - 1)`, which batched gradients do not take. With no `dims` it makes one row.
Tensor as_rows(In tensor, int64_t dims) {
  std::vector<SymInt> shape = tensor.sym_sizes().slice(dims).vec();
  shape.insert(shape.begin(), c10::multiply_integers(tensor.sym_sizes().slice(0, dims)));
  return tensor.reshape_symint(shape);
}

// The saved sizes are those of x up to the indexed dimension.
Tensors gather_backward(const Backward& b) {
  const auto [index, source, offsets] = b.tensors<3>();
  const Tensor rows = as_rows(b.grad(), index.dim());
  if (source.defined()) return {ops::segment_reduce(rows, offsets, source, {}, "sum")};
  const std::vector<SymInt>& sizes = b.saved.sizes;
  if (sizes.size() == 1) return {scatter_sum(rows, {}, index, b.size())};
  const Tensor flat = ops::flat_rows(index, sizes.size() - 1, sizes.back());
  std::vector<SymInt> shape = rows.sym_sizes().slice(1).vec();
  shape.insert(shape.begin(), sizes.begin(), sizes.end());
  return {scatter_sum(rows, {}, flat, c10::multiply_integers(sizes)).view_symint(shape)};
}

Tensor gather_rows(In x, In index, int64_t batch_dims, OptionalIn source, OptionalIn offsets) {
  const Tensor out = below_autograd(ops::planned_gather, x, index, batch_dims, source, offsets);
  if (History history{"MmopsGatherRowsBackward", x})
    history.record(
        out, {{index, value_of(source), value_of(offsets)}, x.sym_sizes().slice(0, batch_dims + 1).vec()},
        gather_backward);
  if (has_tangent(x)) set_tangent(out, ops::planned_gather(tangent(x), index, batch_dims, source, offsets));
  return out;
}

Tensor scaled_gather(In x, In index, In weights) {
  const Tensor out = below_autograd(ops::scaled_gather, x, index, weights);
  if (History history{"MmopsScaledGatherBackward", {x, weights}})
    history.record(out, {{x, index, weights}}, [](const Backward& b) {
      const auto [x, index, weights] = b.tensors<3>();
      Tensors grads(2);
      if (b.needs[0]) grads[0] = scatter_sum(b.grad(), {}, index, x.sym_size(0), weights.conj());
      if (b.needs[1]) grads[1] = as_gradient_of(weights, ops::row_dots(b.grad(), {}, x.conj(), index));
      return grads;
    });
  if (has_tangent({x, weights}))
    set_tangent(out,
                bilinear_tangent(x, weights, [&](In x, In w) { return ops::scaled_gather(x, index, w); }));
  return out;
}

Tensor row_dots(In a, OptionalIn a_index, In b, In b_index) {
  const Tensor dots = below_autograd(ops::row_dots, a, a_index, b, b_index);
  if (History history{"MmopsRowDotsBackward", {a, b}})
    history.record(dots, {{a, value_of(a_index), b, b_index}}, [](const Backward& backward) {
      const auto [a, a_index, b, b_index] = backward.tensors<4>();
      Tensors grads(2);
      if (backward.needs[0])
        grads[0] = scatter_sum(b.conj(), b_index, a_index, a.sym_size(0), backward.grad());
      if (backward.needs[1])
        grads[1] = scatter_sum(a.conj(), a_index, b_index, b.sym_size(0), backward.grad());
      return grads;
    });
  if (has_tangent({a, b}))
    set_tangent(dots,
                bilinear_tangent(a, b, [&](In a, In b) { return ops::row_dots(a, a_index, b, b_index); }));
  return dots;
}

Tensor segment_ids_of(In offsets, In index, const SymInt& rows) {
  return ops::segment_ids(offsets, index.defined() ? index.sym_size(0) : rows);
}

// Row numbers, as those of each of a row's `heads` when these count as rows.
Tensor by_head(In rows, const SymInt& heads) {
  if (!rows.defined()) return rows;
  const Tensor first = rows.to(at::kLong).unsqueeze(1);
  return at::where(first.ge(0), first.mul(heads).add(range_like(rows, heads, at::kLong)), -1).flatten();
}

// A sum as its backward sees it: entry e adds weights[e] * x[index[e]] to segment ids[e]. A head counts as a
// row.
struct Terms {
  Tensor ids, index, weights, grad;
  SymInt rows;

  Terms(In given_ids, In given_index, In given_weights, In given_grad, const SymInt& given_rows)
      : ids(given_ids), index(given_index), weights(given_weights), grad(given_grad), rows(given_rows) {
    if (!weights.defined() || weights.dim() == 1) return;
    const SymInt heads = c10::multiply_integers(weights.sym_sizes().slice(1));
    grad = as_rows(grad, weights.dim());
    ids = by_head(ids, heads), index = by_head(index, heads), weights = as_rows(weights, weights.dim()),
    rows *= heads;
  }
};

// With a plan's `slot`, each row of x has one entry at most, and nothing need be sorted.
Tensor summand_gradient(In grad, In ids, In index, In weights, In slot, const SymInt& rows) {
  if (slot.defined())
    return summand_gradient(grad, ops::ids_by_key(ids, slot), {},
                            weights.defined() ? ops::gather_rows(weights, slot.flatten()) : weights, {},
                            rows);
  const Terms terms(ids, index, conj_of(weights), grad, rows);
  std::vector<SymInt> shape = grad.sym_sizes().vec();
  shape[0] = rows;
  return scatter_sum(terms.grad, terms.ids, terms.index, terms.rows, terms.weights).view_symint(shape);
}

Tensors segment_sum_backward(const Backward& b) {
  const auto [x, offsets, index, weights, slot] = b.tensors<5>();
  const Tensor ids = segment_ids_of(offsets, index, b.size());
  Tensors grads(2);
  if (b.needs[0]) grads[0] = summand_gradient(b.grad(), ids, index, weights, slot, b.size());
  if (b.needs[1]) {
    const Terms terms(ids, index, weights, b.grad(), b.size());
    const Tensor dots = ops::row_dots(as_rows(x.conj(), weights.dim()), terms.index, terms.grad, terms.ids);
    grads[1] = as_gradient_of(weights, dots.view_symint(weights.sym_sizes()));
  }
  return grads;
}

Tensors segment_mean_backward(const Backward& b) {
  const auto [offsets, index, slot] = b.tensors<3>();
  const Tensor ids = segment_ids_of(offsets, index, b.size());
  const at::ScalarType dtype = b.grad().scalar_type();
  const Tensor shares =
      offsets.diff().to(c10::toRealValueType(dtype) == at::kDouble ? dtype : at::kFloat).reciprocal();
  return {summand_gradient(b.grad(), ids, index, ops::gather_rows(shares, ids), slot, b.size())};
}

// Gives each element of `rivals` the values of the segments in which it ties: the adjoint of summing ties.
Tensor spread_over_ties(In values, In offsets, In index, In rivals, In own) {
  const SymInt rows = rivals.sym_size(0);
  const Tensor ids = segment_ids_of(offsets, index, rows);
  if (!index.defined()) {
    // Each row is then a segment of its own, which is empty outside the offsets.
    const Tensor own_offsets = range_like(offsets, rows + 1, at::kLong).clamp(offsets[0], offsets[-1]);
    return ops::reduce_ties(values, own_offsets, ids, own, rivals, /*share=*/false);
  }
  const auto [row_offsets, source] = group_by(at::where(ids.ge(0), index, -1), rows);
  return ops::reduce_ties(values, row_offsets, ops::gather_rows(ids, source), own, rivals, /*share=*/false);
}

Tensors segment_extreme_backward(const Backward& b) {
  const auto [offsets, index, x, out] = b.tensors<4>();
  return {spread_over_ties(ops::reduce_ties(b.grad(), offsets, index, x, out, /*share=*/true), offsets, index,
                           x, out)};
}

Tensor segment_reduce(In x, In offsets, OptionalIn optional_index, OptionalIn optional_weights,
                      std::string_view reduce, OptionalIn optional_slot) {
  const Tensor index = value_of(optional_index), weights = value_of(optional_weights),
               slot = value_of(optional_slot);
  if (reduce == "mean" && weights.defined() && is_differentiated({x, weights})) {
    check_segment_reduce(x, offsets, optional_index, optional_weights, reduce, optional_slot);
    return ops::planned_reduce(x, offsets, optional_index, mean_weights(weights, offsets, x.scalar_type()),
                               "sum", optional_slot);
  }
  const Tensor out = below_autograd(ops::planned_reduce, x, offsets, optional_index, optional_weights, reduce,
                                    optional_slot);
  if (reduce == "max" || reduce == "min") {
    if (History history{"MmopsSegmentExtremeBackward", x})
      history.record(out, {{offsets, index, x.detach(), out.detach()}}, segment_extreme_backward);
    if (has_tangent(x)) {
      const Tensor rivals = x.detach(), own = out.detach();
      const Tensor sums = ops::reduce_ties(tangent(x), offsets, index, rivals, own, /*share=*/false);
      set_tangent(out, ops::reduce_ties(sums, offsets, index, rivals, own, /*share=*/true));
    }
    return out;
  }
  if (reduce == "mean") {
    if (History history{"MmopsSegmentMeanBackward", x})
      history.record(out, {{offsets, index, slot}, {x.sym_size(0)}}, segment_mean_backward);
  } else if (History history{"MmopsSegmentSumBackward", {x, weights}}) {
    history.record(out, {{saved_for(weights, x), offsets, index, weights, slot}, {x.sym_size(0)}},
                   segment_sum_backward);
  }
  if (has_tangent({x, weights}))
    set_tangent(out, bilinear_tangent(x, weights, [&](In x, In w) {
                  return ops::planned_reduce(x, offsets, index, w, reduce, slot);
                }));
  return out;
}

// Linear in `values`. `rivals` and `own` only say which elements tie, and have no gradient.
Tensor reduce_ties(In values, In offsets, OptionalIn index, In rivals, In own, bool share) {
  const Tensor out = below_autograd(ops::reduce_ties, values, offsets, index, rivals, own, share);
  const BackwardFn of_share = [](const Backward& b) -> Tensors {
    const auto [offsets, index, rivals, own] = b.tensors<4>();
    return {ops::reduce_ties(b.grad(), offsets, index, rivals, own, /*share=*/true)};
  };
  const BackwardFn of_sum = [](const Backward& b) -> Tensors {
    const auto [offsets, index, rivals, own] = b.tensors<4>();
    return {spread_over_ties(b.grad(), offsets, index, rivals, own)};
  };
  if (History history{share ? "MmopsTieShareBackward" : "MmopsTieSumBackward", values})
    history.record(out, {{offsets, value_of(index), rivals, own}}, share ? of_share : of_sum);
  if (has_tangent(values))
    set_tangent(out, ops::reduce_ties(tangent(values), offsets, index, rivals, own, share));
  return out;
}

constexpr const char* kGroupedName = "MmopsGroupedScatterAddBackward";

Tensors grouped_backward(const Backward& b) {
  const auto [counts, groups] = b.tensors<2>();
  if (!b.needs[1]) return {b.grad(), {}};
  const auto range = [](In like, int64_t dim) {
    return range_like(like, like.sym_size(dim), like.scalar_type());
  };
  const Tensor is_used = range(groups, 2).lt(counts.unsqueeze(2));
  const Tensor segments = at::where(is_used, range(groups, 1).unsqueeze(1), -1);
  return {b.grad(), scatter_sum(b.grad(), segments.flatten(), groups.flatten(), b.size())};
}

Tensor grouped_scatter_add(In base, In x, In counts, In groups) {
  const Tensor out = below_autograd(ops::grouped_scatter_add, base, x, counts, groups);
  if (History history{kGroupedName, {base, x}})
    history.record(out, {{counts, groups}, {x.sym_size(0)}}, grouped_backward);
  if (has_tangent({base, x}))
    set_tangent(out, ops::grouped_scatter_add(tangent(base), tangent(x), counts, groups));
  return out;
}

void grouped_scatter_add_in_place(In base, In x, In counts, In groups) {
  History history = History::in_place(kGroupedName, {base, x});
  below_autograd(ops::grouped_scatter_add_, base, x, counts, groups);
  if (history) history.record(base, {{counts, groups}, {x.sym_size(0)}}, grouped_backward);
  if (has_tangent({base, x}))
    ops::grouped_scatter_add_(writable_tangent(base, x), tangent(x), counts, groups);
}

}  // namespace

TORCH_LIBRARY_IMPL(mmops, Autograd, library) {
  library.impl("gather_rows", gather_rows);
  library.impl("segment_reduce", segment_reduce);
  library.impl("grouped_scatter_add", grouped_scatter_add);
  library.impl("grouped_scatter_add_", grouped_scatter_add_in_place);
  library.impl("_scaled_gather", scaled_gather);
  library.impl("_row_dots", row_dots);
  library.impl("_segment_ids", torch::CppFunction::makeFallthrough());
  library.impl("_reduce_ties", reduce_ties);
}

}  // namespace mmops
