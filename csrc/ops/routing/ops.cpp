// Routing by a plan: route_plan, dispatch, combine, split_rows and join_rows.
#include "ops/core/precompiled.h"

#include "ops/routing/ops.h"

#include <ATen/OpMathType.h>

#include "common/map/plan_steps.h"
#include "common/move/plan_routes.h"
#include "common/reduce/choices.h"
#include "common/reduce/dot_rows.h"
#include "ops/core/radix_sort.h"
#include "ops/layout/slabs.h"

namespace mmops {

void check_plan(const Op& op, In slot, In source, int64_t most_dims) {
  op.check_indices({"slot", slot});
  op.check_indices({"source", source});
  op.check_dim({"slot", slot}, 1, most_dims);
  op.check_key_count({"slot", slot});
  op.check_shape({"source", source}, slot.sym_numel(), "an entry for each slot");
}

void check_tokens(const Op& op, Arg tokens, In slot) {
  op.check_dim(tokens, 1);
  TORCH_SYM_CHECK(tokens->sym_size(0).sym_eq(slot.sym_size(0)), op, "expected ", tokens, " to have ",
                  slot.sym_size(0), " rows, one for each token of the plan, but it has shape ",
                  tokens->sym_sizes());
}

namespace {

using Plan = std::tuple<Tensor, Tensor, Tensor>;

void check_groups(const Op& op, In slot, In source, In offsets, const char* list, int64_t groups) {
  check_plan(op, slot, source, /*most_dims=*/1);
  op.check_indices({"offsets", offsets});
  op.check_dim({"offsets", offsets}, 1, 1);
  TORCH_CHECK(groups > 0, op, "expected ", list, " to have an entry for each group, but it is empty");
  TORCH_SYM_CHECK(offsets.sym_size(0).sym_eq(groups + 1), op, "expected ", list, " to have ",
                  offsets.sym_size(0) - 1, " entries, one for each group, but it has ", groups);
}

// From a key's flat position to its token. A plan with no keys may have any number of choices.
FastDivmod token_of_key(In slot) { return slot.numel() == 0 ? 1 : choices_of(slot); }

// Packs the parts, in order, into as few `Parts` tables as possible.
std::vector<Parts> tabulate(const Op& op, at::TensorList parts) {
  std::vector<Parts> tables(1);
  for (size_t g = 0; g < parts.size(); ++g) {
    const Rows rows = op.rows(parts[g]);
    if (!tables.back().append(rows)) tables.emplace_back(Parts{int64_t(g)}).append(rows);
  }
  return tables;
}

Plan plan_shape(In keys, SymInt num_groups) {
  const Op op("route_plan", {"keys", keys});
  op.check_labels({"keys", keys});
  op.check_dim({"keys", keys}, 1, 2);
  op.check_key_count({"keys", keys});
  const int64_t groups = num_groups.maybe_as_int().value_or(1);
  TORCH_CHECK(1 <= groups && groups < kMaxKeys, op, "expected num_groups from 1 to 2^31 - 2, but it is ",
              groups);
  return {op.empty(keys.sym_sizes(), at::kInt), op.empty(keys.sym_numel(), at::kInt),
          op.empty(num_groups + 1, at::kInt)};
}

Plan sorted(const Op& op, const Backend& backend, In keys, KeyKind kind, const Plan& plan) {
  const auto& [slot, source, offsets] = plan;
  sort_keys(op, backend, {op.labels(keys), kind, offsets.numel() - 1},
            {slot.data_ptr<int32_t>(), source.data_ptr<int32_t>(), offsets.data_ptr<int32_t>()});
  return plan;
}

Plan local_plan_shape(In keys, SymInt num_groups, bool) { return plan_shape(keys, num_groups); }

Plan local_plan(In keys, SymInt num_groups, bool is_strict) {
  const Plan plan = plan_shape(keys, num_groups);
  const Op op("route_plan", {"keys", keys});
  return sorted(op, op.open(), keys, is_strict ? KeyKind::kExpert : KeyKind::kLocal, plan);
}

Plan route_plan_shape(In keys, SymInt num_groups, std::optional<SymInt> capacity) {
  if (capacity)
    TORCH_SYM_CHECK(capacity->sym_ge(0), "mmops::route_plan: expected capacity to be at least 0, but it is ",
                    *capacity);
  return plan_shape(keys, num_groups);
}

Plan route_plan(In keys, SymInt num_groups, std::optional<SymInt> capacity) {
  const Plan plan = route_plan_shape(keys, num_groups, capacity);
  const Op op("route_plan", {"keys", keys});
  const Backend backend = op.open();
  const auto [slot, source, offsets] = sorted(op, backend, keys, KeyKind::kGroup, plan);
  if (!capacity || capacity->expect_int() >= keys.numel()) return plan;

  const Tensor kept =
      offsets.diff(1, 0, offsets.narrow(0, 0, 1)).clamp_max_(capacity->expect_int()).cumsum(0, at::kInt);
  backend.for_each(KeepFirst{{{}, offsets.numel() - 1, keys.numel(), op.indices(offsets), {}},
                             kept.data_ptr<int32_t>(),
                             slot.data_ptr<int32_t>(),
                             source.fill_(-1).data_ptr<int32_t>()},
                   keys.numel());
  return {slot, source, kept};
}

Tensor dispatch_shape(const Op& op, In x, In slot, In source, OptionalIn weights, const SymInt& size) {
  check_plan(op, slot, source);
  check_tokens(op, {"x", x}, slot);
  if (given(weights)) {
    op.check_differentiable({"x", x});
    op.check_weights({"weights", *weights}, {"x", x}, slot.sym_sizes(), "that of slot");
  }
  return op.empty_rows(size, x);
}

Tensor dispatch(const Op& op, In x, In slot, In source, OptionalIn weights, const SymInt& size) {
  const Tensor packed = dispatch_shape(op, x, slot, source, weights, size);
  const Backend backend = op.open();
  for_each_slab(op, backend, x, 1, slot.numel(), [&](In tokens, Slab slab) {
    backend.move_rows(DispatchRoute{{},
                                    op.rows(tokens),
                                    op.rows(slab.of(packed)),
                                    op.indices(slot),
                                    op.indices(source),
                                    token_of_key(slot)},
                      {row_bytes(tokens), op.weights(weights), given(weights) ? dtype_of(x) : Dtype{}});
  });
  return packed;
}

template <auto body>
Tensor plain_dispatch(In x, In slot, In source) {
  return body(Op("dispatch", {"x", x}), x, slot, source, std::nullopt, slot.sym_numel());
}

template <auto body>
Tensor scaled_dispatch(In x, In slot, In source, OptionalIn weights, SymInt size) {
  return body(Op("combine (derivative)", {"x", x}), x, slot, source, weights, size);
}

// One choice and nothing to add: an exact copy, of any dtype.
bool combine_copies(In slot, OptionalIn weights, OptionalIn base) {
  return !given(weights) && !given(base) && (slot.dim() == 1 || slot.sym_size(1) == 1);
}

Tensor combine_shape(In rows, In slot, In source, OptionalIn weights, OptionalIn base) {
  const Op op("combine", {"rows", rows});
  op.check_dim({"rows", rows}, 1);
  check_plan(op, slot, source);
  if (!combine_copies(slot, weights, base)) op.check_summable({"rows", rows});
  if (given(weights))
    op.check_weights({"weights", *weights}, {"rows", rows}, slot.sym_sizes(), "that of slot");
  if (given(base)) {
    op.check_same_rows({"base", *base}, {"rows", rows});
    check_tokens(op, {"base", *base}, slot);
  }
  return op.empty_rows(slot.sym_size(0), rows);
}

Tensor combine(In rows, In slot, In source, OptionalIn weights, OptionalIn base) {
  const Tensor out = combine_shape(rows, slot, source, weights, base);
  const Op op("combine", {"rows", rows});
  const Backend backend = op.open();
  for_each_slab(op, backend, rows, 1, slot.numel(), [&](In packed, Slab slab) {
    const Rows from = op.rows(packed), to = op.rows(slab.of(out));
    if (combine_copies(slot, weights, base))
      return backend.move_rows(GatherRoute{{}, from, to, op.indices(slot), FaultKind::kSlot},
                               {row_bytes(packed)});
    backend.reduce_rows(Choices{{}, slot.size(0), slot.numel(), choices_of(slot), op.indices(slot), false},
                        {ReduceKind::kSum, dtype_of(rows), row_bytes(packed), from, to,
                         given(base) ? op.rows(slab.of(*base)) : Rows{}, op.weights(weights)});
  });
  return out;
}

Tensor choice_dots_shape(In x, In rows, In slot, In source) {
  const Op op("combine (derivative)", {"x", x});
  check_plan(op, slot, source);
  check_tokens(op, {"x", x}, slot);
  op.check_same_rows({"rows", rows}, {"x", x});
  op.check_differentiable({"x", x});
  return op.empty(slot.sym_sizes(), at::toOpMathType(x.scalar_type()));
}

Tensor choice_dots(In x, In rows, In slot, In source) {
  const Tensor dots = choice_dots_shape(x, rows, slot, source);
  const Op op("combine (derivative)", {"x", x});
  op.open().run(RowDots{dtype_of(x),
                        row_bytes(x),
                        op.rows(x),
                        op.rows(rows),
                        {},
                        op.indices(slot),
                        token_of_key(slot),
                        static_cast<char*>(dots.data_ptr())});
  return dots;
}

std::vector<Tensor> split_rows_shape(In x, In slot, In source, In offsets, SymIntArrayRef sizes) {
  const Op op("split_rows", {"x", x});
  check_groups(op, slot, source, offsets, "sizes", sizes.size());
  check_tokens(op, {"x", x}, slot);
  std::vector<Tensor> parts;
  parts.reserve(sizes.size());
  for (const SymInt& size : sizes) {
    TORCH_SYM_CHECK(size.sym_ge(0), op, "expected sizes[", parts.size(), "] to be at least 0, but it is ",
                    size);
    parts.push_back(op.empty_rows(size, x));
  }
  return parts;
}

std::vector<Tensor> split_rows(In x, In slot, In source, In offsets, SymIntArrayRef sizes) {
  std::vector<Tensor> parts = split_rows_shape(x, slot, source, offsets, sizes);
  const Op op("split_rows", {"x", x});
  const Backend backend = op.open();
  for (const Parts& table : tabulate(op, parts))
    backend.move_rows(
        SplitRoute{{}, op.rows(x), {op.indices(slot), op.indices(source)}, op.indices(offsets), table},
        {row_bytes(x)});
  return parts;
}

Tensor join_rows_shape(at::TensorList parts, In slot, In source, In offsets) {
  const Op op("join_rows", {"slot", slot});
  check_groups(op, slot, source, offsets, "parts", parts.size());
  for (size_t g = 0; g < parts.size(); ++g) {
    op.check_device({"parts", parts[g], int64_t(g)});
    op.check_dim({"parts", parts[g], int64_t(g)}, 1);
    op.check_same_rows({"parts", parts[g], int64_t(g)}, {"parts", parts[0], 0});
  }
  return op.empty_rows(slot.sym_size(0), parts[0]);
}

Tensor join_rows(at::TensorList parts, In slot, In source, In offsets) {
  const Tensor out = join_rows_shape(parts, slot, source, offsets);
  const Op op("join_rows", {"slot", slot});
  const Backend backend = op.open();
  const std::vector<Parts> tables = tabulate(op, parts);
  JoinRoute route{{},
                  op.rows(out),
                  {op.indices(slot), op.indices(source)},
                  op.indices(offsets),
                  tables[0].access,
                  nullptr,
                  0,
                  tables[0]};
  // A token may be in any group, so one launch must see all the tables.
  Tensor stored;
  if (tables.size() > 1) {
    stored = op.empty({int64_t(tables.size()) - 1, int64_t(sizeof(Parts))}, at::kByte);
    auto* more = static_cast<Parts*>(stored.data_ptr());
    route.more = more;
    for (const Parts& table : c10::ArrayRef(tables).slice(1)) {
      backend.for_each(StoreParts{table, more + route.more_count++}, StoreParts::kSteps);
      route.parts_access = route.parts_access | table.access;
    }
  }
  backend.move_rows(route, {row_bytes(out)});
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<route_plan_shape, route_plan>(library,
                                       "route_plan(Tensor keys, SymInt num_groups, SymInt? capacity=None) -> "
                                       "(Tensor slot, Tensor source, Tensor offsets)");
  define<plain_dispatch<dispatch_shape>, plain_dispatch<dispatch>>(
      library, "dispatch(Tensor x, Tensor slot, Tensor source) -> Tensor");
  define<combine_shape, combine>(
      library,
      "combine(Tensor rows, Tensor slot, Tensor source, Tensor? weights=None, Tensor? base=None) -> Tensor");
  define<split_rows_shape, split_rows>(
      library,
      "split_rows(Tensor x, Tensor slot, Tensor source, Tensor offsets, SymInt[] sizes) -> Tensor[]");
  define<join_rows_shape, join_rows>(
      library, "join_rows(Tensor[] parts, Tensor slot, Tensor source, Tensor offsets) -> Tensor");

  // For expert parallelism, which names the experts of other ranks by keys past the last local one. With
  // `is_strict` that key is `num_groups`, and any other that names no group is a fault.
  define<local_plan_shape, local_plan>(library,
                                       "_local_plan(Tensor keys, SymInt num_groups, bool is_strict=False) -> "
                                       "(Tensor slot, Tensor source, Tensor offsets)");
  define<scaled_dispatch<dispatch_shape>, scaled_dispatch<dispatch>>(
      library,
      "_scaled_dispatch(Tensor x, Tensor slot, Tensor source, Tensor? weights, SymInt size) -> Tensor");
  define<choice_dots_shape, choice_dots>(
      library, "_choice_dots(Tensor x, Tensor rows, Tensor slot, Tensor source) -> Tensor");
}

}  // namespace mmops
