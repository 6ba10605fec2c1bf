// Gathers and segment reductions.
#include "ops/core/precompiled.h"

#include "ops/segments/ops.h"

#include <ATen/OpMathType.h>

#include "common/reduce/dot_rows.h"
#include "common/reduce/log_sum_exp.h"
#include "common/reduce/segments.h"

namespace mmops {
namespace {

constexpr const char* kDerivative = "segment_reduce (derivative)";

Tensor gather_rows_shape(In x, In index) {
  const Op op("gather_rows", {"x", x});
  op.check_dim({"x", x}, 1);
  op.check_indices({"index", index});
  return op.empty_rows(index.sym_sizes(), x);
}

GatherRoute gather_route(const Op& op, In x, In index, In out) {
  return {{}, op.rows(x), op.rows(out, index.dim()), op.indices(index), FaultKind::kIndex};
}

Tensor gather_rows(In x, In index) {
  const Tensor out = gather_rows_shape(x, index);
  const Op op("gather_rows", {"x", x});
  op.open().move_rows(gather_route(op, x, index, out), {row_bytes(x)});
  return out;
}

Tensor scaled_gather_shape(In x, In index, In weights) {
  const Op op(kDerivative, {"x", x});
  op.check_differentiable({"x", x});
  op.check_weights({"weights", weights}, {"x", x}, index.sym_sizes(), "that of index");
  return gather_rows_shape(x, index);
}

Tensor scaled_gather(In x, In index, In weights) {
  const Tensor out = scaled_gather_shape(x, index, weights);
  const Op op(kDerivative, {"x", x});
  op.open().move_rows(gather_route(op, x, index, out), {row_bytes(x), op.weights(weights), dtype_of(x)});
  return out;
}

// Returns the number of segments.
SymInt check_offsets(const Op& op, In offsets) {
  op.check_indices({"offsets", offsets});
  op.check_dim({"offsets", offsets}, 1, 1);
  TORCH_SYM_CHECK(offsets.sym_size(0).sym_ge(1), op,
                  "expected offsets to have at least 1 entry, but it is empty");
  return offsets.sym_size(0) - 1;
}

// Returns the number of entries.
SymInt check_entries(const Op& op, Arg x, OptionalIn index) {
  op.check_dim(x, 1);
  if (!given(index)) return x->sym_size(0);
  op.check_indices({"index", *index});
  op.check_dim({"index", *index}, 1, 1);
  return index->sym_size(0);
}

Offsets segmentation(const Op& op, In x, In offsets, OptionalIn index) {
  return {{},
          offsets.size(0) - 1,
          (given(index) ? *index : x).size(0),
          op.indices(offsets),
          given(index) ? op.indices(*index) : Indices{}};
}

ReduceKind parse_reduce(const Op& op, std::string_view reduce) {
  if (reduce == "sum") return ReduceKind::kSum;
  if (reduce == "mean") return ReduceKind::kMean;
  if (reduce == "max") return ReduceKind::kMax;
  TORCH_CHECK(reduce == "min", op, "expected reduce to be 'sum', 'mean', 'max' or 'min', but it is '", reduce,
              "'");
  return ReduceKind::kMin;
}

Tensor segment_reduce_shape(In x, In offsets, OptionalIn index, OptionalIn weights, std::string_view reduce) {
  const Op op("segment_reduce", {"x", x});
  const ReduceKind kind = parse_reduce(op, reduce);
  const SymInt segments = check_offsets(op, offsets), entries = check_entries(op, {"x", x}, index);
  op.check_summable({"x", x});
  TORCH_CHECK(kind != ReduceKind::kMean || x.is_floating_point() || x.is_complex(), op,
              "expected x to be floating point or complex for 'mean', but it is ", x.scalar_type());
  TORCH_CHECK(kind == ReduceKind::kSum || kind == ReduceKind::kMean || !x.is_complex(), op,
              "expected x to be real for '", reduce, "', but it is ", x.scalar_type());
  if (given(weights)) {
    TORCH_CHECK(kind == ReduceKind::kSum, op, "weights go with 'sum' only, but reduce is '", reduce, "'");
    op.check_weights({"weights", *weights}, {"x", x}, entries,
                     given(index) ? "that of index" : "an entry for each row of x");
  }
  return op.empty_rows(segments, x);
}

Tensor segment_reduce(In x, In offsets, OptionalIn index, OptionalIn weights, std::string_view reduce) {
  const Tensor out = segment_reduce_shape(x, offsets, index, weights, reduce);
  const Op op("segment_reduce", {"x", x});
  const Reduction job{parse_reduce(op, reduce), dtype_of(x), row_bytes(x), op.rows(x), op.rows(out), {},
                      op.weights(weights)};
  if (job.kind == ReduceKind::kMax || job.kind == ReduceKind::kMin)
    op.open().reduce_rows<Extreme>(segmentation(op, x, offsets, index), job);
  else
    op.open().reduce_rows(segmentation(op, x, offsets, index), job);
  return out;
}

// Lets the tests reach a reducer whose state is not a single number. It has no derivative.
Tensor segment_logsumexp(In x, In offsets) {
  const Tensor out = segment_reduce_shape(x, offsets, {}, {}, "sum");
  const Op op("_segment_logsumexp", {"x", x});
  TORCH_CHECK(x.scalar_type() == at::kFloat, op, "expected x to be float32");
  op.open().reduce_rows<LogSumExp>(segmentation(op, x, offsets, {}),
                                   {{}, dtype_of(x), row_bytes(x), op.rows(x), op.rows(out)});
  return out;
}

Tensor reduce_ties_shape(In values, In offsets, OptionalIn index, In rivals, In own, bool share) {
  const Op op(kDerivative, {"rivals", rivals});
  const SymInt segments = check_offsets(op, offsets);
  check_entries(op, {"rivals", rivals}, index);
  op.check_summable({"rivals", rivals});
  TORCH_CHECK(rivals.is_floating_point(), op, "expected real floats, but got ", rivals.scalar_type());
  op.check_same_rows({"own", own}, {"rivals", rivals});
  op.check_same_rows({"values", values}, {"rivals", rivals});
  const Tensor out = op.empty_rows(segments, rivals);
  op.check_shape({"own", own}, out.sym_sizes(), "a row for each segment");
  op.check_shape({"values", values}, (share ? own : rivals).sym_sizes(), "that of what it goes with");
  return out;
}

Tensor reduce_ties(In values, In offsets, OptionalIn index, In rivals, In own, bool share) {
  const Tensor out = reduce_ties_shape(values, offsets, index, rivals, own, share);
  const Op op(kDerivative, {"rivals", rivals});
  op.open().reduce_rows<Ties>(segmentation(op, rivals, offsets, index),
                              {share ? ReduceKind::kTieShare : ReduceKind::kTieSum,
                               dtype_of(out),
                               row_bytes(out),
                               op.rows(share ? rivals : values),
                               op.rows(out),
                               share ? op.rows(values) : Rows{},
                               {},
                               op.rows(rivals),
                               op.rows(own)});
  return out;
}

Tensor segment_ids_shape(In offsets, SymInt entries) {
  const Op op(kDerivative, {"offsets", offsets});
  check_offsets(op, offsets);
  op.check_key_count({"offsets", offsets});
  return op.empty(entries, at::kInt);
}

Tensor segment_ids(In offsets, SymInt entries) {
  const Tensor ids = segment_ids_shape(offsets, entries);
  const Op op(kDerivative, {"offsets", offsets});
  op.open().for_each(SegmentIds{segmentation(op, ids, offsets, std::nullopt), ids.data_ptr<int32_t>()},
                     ids.numel());
  return ids;
}

Tensor row_dots_shape(In a, OptionalIn a_index, In b, In b_index) {
  const Op op(kDerivative, {"a", a});
  const SymInt entries = check_entries(op, {"a", a}, a_index);
  op.check_differentiable({"a", a});
  op.check_same_rows({"b", b}, {"a", a});
  op.check_indices({"b_index", b_index});
  op.check_shape({"b_index", b_index}, entries, "an entry for each pair");
  op.check_key_count({"b_index", b_index});
  return op.empty(entries, at::toOpMathType(a.scalar_type()));
}

Tensor row_dots(In a, OptionalIn a_index, In b, In b_index) {
  const Tensor dots = row_dots_shape(a, a_index, b, b_index);
  const Op op(kDerivative, {"a", a});
  op.open().run(RowDots{dtype_of(a), row_bytes(a), op.rows(a), op.rows(b),
                        given(a_index) ? op.indices(*a_index) : Indices{}, op.indices(b_index), FastDivmod(1),
                        static_cast<char*>(dots.data_ptr())});
  return dots;
}

void check_grouped(const Op& op, In base, In x, In counts, In groups) {
  op.check_dim({"base", base}, 1);
  op.check_summable({"base", base});
  op.check_same_rows({"x", x}, {"base", base});
  op.check_indices({"counts", counts});
  op.check_indices({"groups", groups});
  op.check_dim({"counts", counts}, 2, 2);
  op.check_dim({"groups", groups}, 3, 3);
  op.check_shape({"counts", counts}, {counts.sym_size(0), base.sym_size(0)}, "buffers by rows of base");
  op.check_shape({"groups", groups}, {counts.sym_size(0), base.sym_size(0), groups.sym_size(2)},
                 "that of counts, by capacity");
}

// `out` is either `base` or a fresh tensor.
void add_grouped(const Op& op, In out, In base, In x, In counts, In groups) {
  op.open().reduce_rows(
      Bins{{},
           base.size(0),
           groups.numel(),
           groups.size(0),
           groups.size(2),
           op.indices(counts),
           op.indices(groups),
           /*skip_empty=*/out.is_same(base)},
      {ReduceKind::kSum, dtype_of(x), row_bytes(x), op.rows(x), op.rows(out), op.rows(base)});
}

Tensor grouped_scatter_add_shape(In base, In x, In counts, In groups) {
  const Op op("grouped_scatter_add", {"base", base});
  check_grouped(op, base, x, counts, groups);
  return op.empty(base.sym_sizes(), base.scalar_type());
}

Tensor grouped_scatter_add(In base, In x, In counts, In groups) {
  const Tensor out = grouped_scatter_add_shape(base, x, counts, groups);
  add_grouped(Op("grouped_scatter_add", {"base", base}), out, base, x, counts, groups);
  return out;
}

void grouped_scatter_add_in_place_shape(In base, In x, In counts, In groups) {
  check_grouped(Op("grouped_scatter_add_", {"base", base}), base, x, counts, groups);
}

void grouped_scatter_add_in_place(In base, In x, In counts, In groups) {
  grouped_scatter_add_in_place_shape(base, x, counts, groups);
  const Op op("grouped_scatter_add_", {"base", base});
  op.check_writable({"base", base}, {{"x", x}, {"counts", counts}, {"groups", groups}});
  // `Bins` reads each count more than once. If a write to `base` changed one in between, it could read
  // outside `groups`, so counts that may overlap `base` are cloned.
  const Bounds written = op.rows(base).bounds, read = op.rows(counts).bounds;
  const bool may_change = written.begin < read.end && read.begin < written.end;
  add_grouped(op, base, base, as_stored_in(base, x), may_change ? counts.clone() : counts.resolve_neg(),
              groups.resolve_neg());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<gather_rows_shape, gather_rows>(library, "gather_rows(Tensor x, Tensor index) -> Tensor");
  define<segment_reduce_shape, segment_reduce>(library,
                                               "segment_reduce(Tensor x, Tensor offsets, Tensor? index=None, "
                                               "Tensor? weights=None, str reduce=\"sum\") -> Tensor");
  define<grouped_scatter_add_shape, grouped_scatter_add>(
      library, "grouped_scatter_add(Tensor base, Tensor x, Tensor counts, Tensor groups) -> Tensor");
  define_in_place<ops::grouped_scatter_add_, grouped_scatter_add_in_place_shape, grouped_scatter_add_in_place,
                  0>(library,
                     "grouped_scatter_add_(Tensor(a!) base, Tensor x, Tensor counts, Tensor groups) -> ()");

  define<scaled_gather_shape, scaled_gather>(
      library, "_scaled_gather(Tensor x, Tensor index, Tensor weights) -> Tensor");
  define<row_dots_shape, row_dots>(
      library, "_row_dots(Tensor a, Tensor? a_index, Tensor b, Tensor b_index) -> Tensor");
  define<segment_ids_shape, segment_ids>(library, "_segment_ids(Tensor offsets, SymInt entries) -> Tensor");
  define<reduce_ties_shape, reduce_ties>(library,
                                         "_reduce_ties(Tensor values, Tensor offsets, Tensor? index, Tensor "
                                         "rivals, Tensor own, bool share) -> Tensor");

  library.def("_segment_logsumexp(Tensor x, Tensor offsets) -> Tensor", segment_logsumexp);
}

}  // namespace mmops
