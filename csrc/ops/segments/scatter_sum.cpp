// The gradient of any gather.
//
// Note [Distinct targets]
// Sums by target need a sort, which takes most of the time if rows are short. Yet targets are often distinct:
// a permutation, a top-k, the source of a plan. So each entry first claims its target, and the rows are moved
// as the claims say. The sort and the sums follow, for the rows that have several claims, and on a GPU their
// kernels return at once if there are none.
#include "ops/core/precompiled.h"

#include <ATen/ops/where.h>

#include "common/reduce/claims.h"
#include "common/reduce/runs.h"
#include "ops/core/autograd.h"
#include "ops/core/radix_sort.h"
#include "ops/routing/ops.h"
#include "ops/segments/ops.h"

namespace mmops {
namespace {

constexpr const char* kName = "gather_rows (derivative)";

// A sort costs as much as moving about 300 bytes for each entry, and a row with several claims is written
// twice.
constexpr int64_t kMaxClaimedRowBytes = 512;

const Call<Tensor(In x, OptionalIn from, In to, SymInt size)> unweighted_op{"_scatter_sum"};

void check_groups(const SymInt& groups) {
  TORCH_CHECK(groups.maybe_as_int().value_or(0) < kMaxKeys,
              "mmops: cannot take the gradient of a gather from ", groups,
              " rows: expected fewer than 2^31 - 1");
}

Tensor sorted_sum(In x, In from, In to, const SymInt& size, In weights) {
  const auto [offsets, source] = group_by(from.defined() ? at::where(from.ge(0), to, -1) : to, size);
  return ops::segment_reduce(x, offsets, from.defined() ? ops::gather_rows(from, source) : source,
                             weights.defined() ? ops::gather_rows(weights, source) : weights, "sum");
}

Tensor shape(In x, OptionalIn from, In to, SymInt size) {
  const Op op(kName, {"x", x});
  op.check_dim({"x", x}, 1);
  op.check_summable({"x", x});
  op.check_indices({"target", to});
  op.check_key_count({"target", to});
  if (given(from)) {
    op.check_indices({"source", *from});
    op.check_shape({"source", *from}, to.sym_sizes(), "that of target");
  }
  check_groups(size);
  return op.empty_rows(size, x);
}

Tensor kernel(In x, OptionalIn from, In to, SymInt size) {
  Tensor out = shape(x, from, to, size);
  const Op op(kName, {"x", x});
  const Backend backend = op.open();
  const int64_t entries = to.numel(), rows = out.size(0), bytes = row_bytes(x);
  if (entries == 0 || out.numel() == 0) return out.zero_();
  if (x.size(0) > kMaxKeys || entries > rows || bytes > kMaxClaimedRowBytes) {
    out.reset();
    return sorted_sum(x, value_of(from), to, size, {});
  }

  const Tensor sources = op.empty({rows + 1}, at::kInt);
  const Links links{given(from) ? op.indices(*from) : Indices{}, op.indices(to), x.size(0), rows};
  const Claims claims{links, sources.data_ptr<int32_t>()};
  backend.run(claims);
  backend.move_rows(GatherRoute{{}, op.rows(x), op.rows(out), op.indices(sources), FaultKind::kIndex},
                    {bytes});
  const Condition has_duplicates{claims.lost()};
  if (x.is_cpu() && has_duplicates.is_false()) return out;

  const EntryFormat format = EntryFormat::of(links.from_rows);
  const auto pack = [&](uint64_t* packed) {
    const PackLinks step{links, format, packed, has_duplicates};
    backend.for_each(step, step.steps());
  };
  const Tensor sorted = sorted_entries(op, backend, entries, rows, format, pack, has_duplicates);
  Runs runs{{}, entries, entries, rows, sorted.data_ptr<uint64_t>(), format};
  runs.skips_singles = true;
  Reduction sums{ReduceKind::kSum, dtype_of(x), bytes, op.rows(x), op.rows(out)};
  sums.only_if = has_duplicates;
  backend.reduce_rows(runs, sums);
  return out;
}

Tensor autograd(In x, OptionalIn from, In to, SymInt size) {
  const Tensor out = below_autograd(unweighted_op, x, from, to, size);
  if (History history{"MmopsScatterSumBackward", x})
    history.record(out, {{value_of(from), to}, {x.sym_size(0)}}, [](const Backward& b) -> Tensors {
      const auto [from, to] = b.tensors<2>();
      return {scatter_sum(b.grad(), to.flatten(), from, b.size())};
    });
  if (has_tangent(x)) set_tangent(out, unweighted_op(tangent(x), from, to, size));
  return out;
}

}  // namespace

Grouping group_by(In keys, const SymInt& groups) {
  check_groups(groups);
  const auto [slot, source, offsets] = ops::route_plan(keys.flatten(), groups.max(1), {});
  return {offsets.narrow_symint(0, 0, groups + 1), source};
}

Tensor scatter_sum(In x, In from, In to, const SymInt& size, In weights) {
  if (!to.defined())
    return weights.defined() ? ops::scaled_gather(x, from, weights) : ops::gather_rows(x, from);
  return weights.defined() ? sorted_sum(x, from, to, size, weights) : unweighted_op(x, from, to, size);
}

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<shape, kernel, autograd>(
      library, "_scatter_sum(Tensor x, Tensor? source, Tensor target, SymInt size) -> Tensor");
}

}  // namespace mmops
