#include "ops/core/precompiled.h"

#include "ops/indexing/indexer.h"

#include <ATen/Context.h>
#include <c10/util/accumulate.h>

#include "common/move/index_route.h"
#include "common/reduce/add_buckets.h"
#include "common/reduce/choices.h"
#include "common/reduce/runs.h"
#include "common/reduce/scatter_add.h"
#include "ops/core/radix_sort.h"
#include "ops/modality/ops.h"

namespace mmops {
namespace {

// Rows at least this long are moved at full speed, so dimensions before the indices need not be part of them.
constexpr int64_t kLongRowBytes = 128;
// Up to this width adding element by element beats sorting. Past it the sort is a small part of the work.
constexpr int64_t kMaxScatterAddBytes = 256;
// A scalar that fills many rows is first spread over one, so that it moves in wide vectors.
constexpr int64_t kMinFilledBytes = 4 << 20, kMaxSpreadBytes = 64 << 10;

bool is_deterministic() { return at::globalContext().deterministicAlgorithms(); }

}  // namespace

Indexer::Indexer(const Op& op, const Tensor& x, const IndexList& indices, SymIntArrayRef values)
    : op_(op),
      indices_(indices),
      shape_(op, x, indices, values),
      entries_(c10::asIntArrayRefUnchecked(shape_.entries)),
      backend_(op.open()) {}

void Indexer::Dims::add_broadcast(const Tensor& tensor, int64_t dim, int64_t rank, int64_t size) {
  const int64_t own_dim = dim - (rank - tensor.dim());
  add(size, own_dim < 0 || tensor.size(own_dim) == 1 ? 0 : tensor.stride(own_dim));
}

Rows Indexer::rows(const Tensor& tensor, const Dims& outer, const Dims& inner) const {
  return op_.rows(tensor, outer.sizes, outer.strides, inner.sizes, inner.strides);
}

Rows Indexer::cell_rows(const Tensor& x, size_t batch_dims) const {
  Dims outer, inner;
  for (size_t i = 0; i < shape_.row_dims.size(); ++i)
    (i < batch_dims ? outer : inner).add(x.size(shape_.row_dims[i]), x.stride(shape_.row_dims[i]));
  for (const int64_t dim : shape_.cell_dims) outer.add(x.size(dim), x.stride(dim));
  return rows(x, outer, inner);
}

Rows Indexer::entry_rows(const Tensor& x, const Tensor& values, size_t batch_dims) const {
  Dims outer, inner;
  for (size_t i = 0; i < shape_.row_dims.size(); ++i)
    (i < batch_dims ? outer : inner)
        .add_broadcast(values, shape_.result_dim(i), shape_.rank(), x.size(shape_.row_dims[i]));
  for (size_t i = 0; i < entries_.size(); ++i)
    outer.add_broadcast(values, shape_.position + i, shape_.rank(), entries_[i]);
  return rows(values, outer, inner);
}

int64_t Indexer::row_bytes(const Tensor& x, size_t batch_dims) const {
  int64_t bytes = x.element_size();
  for (size_t i = batch_dims; i < shape_.row_dims.size(); ++i) bytes *= x.size(shape_.row_dims[i]);
  return bytes;
}

size_t Indexer::batch_dims(const Tensor& x) const {
  const size_t before_last_index = shape_.cell_dims.back() + 1 - shape_.cell_dims.size();
  return row_bytes(x, before_last_index) >= kLongRowBytes ? before_last_index : 0;
}

template <int kCapacity>
void Indexer::make_locator(const Tensor& x, Locator<kCapacity>& locator) {
  locator.entries = c10::multiply_integers(entries_);
  locator.cells = 1;
  int32_t* counts = nullptr;
  if (shape_.masks > 0)
    counts = held_.emplace_back(op_.empty({2 * shape_.masks + 1}, at::kInt)).data_ptr<int32_t>();

  int masks = 0;
  for (size_t i = 0; i < indices_.tensors.size(); ++i) {
    const Tensor index = indices_.tensors[i].is_neg() ? held_.emplace_back(indices_.tensors[i].resolve_neg())
                                                      : indices_.tensors[i];
    IndexTerm& term = locator.terms[locator.count++];
    if (is_mask(index)) {
      const Tensor positions = held_.emplace_back(op_.empty({index.numel()}, at::kInt));
      int32_t* offsets = counts + 2 * masks++;
      sort_keys(op_, backend_, {op_.labels(index), KeyKind::kMask, 1},
                {nullptr, positions.data_ptr<int32_t>(), offsets});
      term = {op_.indices(positions), index.numel(), offsets + 1};
    } else {
      Dims dims;
      for (size_t d = 0; d < entries_.size(); ++d) dims.add_broadcast(index, d, entries_.size(), entries_[d]);
      term = {op_.indices(index), x.size(indices_.dims[i]), nullptr};
      term.index.axes = op_.axes(dims.sizes, dims.strides, index.element_size());
    }
    locator.cells *= term.extent;
  }
  if (masks == 0) return;
  locator.width = entries_.back();
  locator.length = counts + 2 * masks;
  backend_.for_each(MatchMasks{counts, masks, shape_.index_length.expect_int(),
                               shape_.values_length.expect_int(), counts + 2 * masks},
                    1);
}

template <int kCapacity>
void Indexer::pack_cells(const Locator<kCapacity>& locator, EntryFormat format, uint64_t* entries,
                         const Labels& carried) {
  PackCells step{{locator.entries, locator.cells, locator.width, locator.length, locator.count},
                 format,
                 entries,
                 carried};
  std::copy_n(locator.terms, locator.count, step.locator.terms);
  backend_.for_each(step, step.steps());
}

void Indexer::put(const Tensor& x, const Tensor& given_values, bool accumulate, bool allow_atomics) {
  Tensor values = given_values;
  const int64_t bytes = row_bytes(x);
  if (values.numel() == 1 && shape_.position == 0 && kVecBytes <= bytes && bytes <= kMaxSpreadBytes &&
      bytes * c10::multiply_integers(entries_) >= kMinFilledBytes) {
    c10::DimVector row;
    for (const int64_t dim : shape_.row_dims) row.push_back(x.size(dim));
    values = values.view(at::IntArrayRef{}).expand(row).contiguous();
  }

  if (shape_.masks == 1 && indices_.tensors.size() == 1)
    put_by_mask(x, values, accumulate);
  else if (accumulate)
    add(x, values, allow_atomics);
  else
    move(x, values, /*is_put=*/true);
}

// A lone mask names no cell twice, so ranking it is enough: there are no duplicates to sort out.
void Indexer::put_by_mask(const Tensor& x, const Tensor& values, bool accumulate) {
  const int64_t length = shape_.values_length.expect_int();
  scatter_by_mask(op_, backend_, indices_.tensors[0], length == 1 ? -1 : length, accumulate,
                  {ReduceKind::kSum, accumulate ? dtype_of(x) : Dtype{}, row_bytes(x), entry_rows(x, values),
                   cell_rows(x), cell_rows(x)});
}

template <int kCapacity>
void Indexer::move(const Tensor& x, const Tensor& values, bool is_put) {
  if (kCapacity > 1 && indices_.tensors.size() == 1) return move<1>(x, values, is_put);
  const size_t batch = batch_dims(x);
  IndexRoute<kCapacity> route{};
  make_locator(x, route.locator);
  if (row_bytes(x) == 0) return;
  route.x = cell_rows(x, batch);
  route.values = entry_rows(x, values, batch);
  route.is_put = is_put;
  Tensor superseded;
  if (is_put && is_deterministic()) {
    const int64_t count = route.locator.entries;
    superseded = find_superseded(op_, backend_, count, route.locator.cells, [&](uint64_t* entries) {
      pack_cells(route.locator, EntryFormat::of(count), entries);
    });
    route.superseded = superseded.data_ptr<bool>();
  }
  backend_.move_rows(route, {row_bytes(x, batch)});
}

void Indexer::add(const Tensor& x, const Tensor& values, bool allow_atomics) {
  ScatterAdd job{dtype_of(x), row_bytes(x), cell_rows(x), entry_rows(x, values)};
  make_locator(x, job.locator);
  if (job.row_bytes == 0) return;
  const bool needs_no_sort = x.is_cpu() || (allow_atomics && !is_deterministic());
  if (needs_no_sort && ScatterAdd::supports(job.dtype) && job.row_bytes <= kMaxScatterAddBytes) {
    if (backend_.has_work(job.locator.entries, job.row_bytes)) backend_.run(job);
    return;
  }
  if (const AddBuckets buckets{job}; backend_.gpu() && buckets.suits(*backend_.gpu()))
    return backend_.run_on_gpu(buckets);

  const int64_t count = job.locator.entries, cells = job.locator.cells;
  const bool carries =
      job.row_bytes == x.element_size() && job.row_bytes <= PackCells::kMaxCarriedBytes && cells < UINT32_MAX;
  const EntryFormat format = carries ? EntryFormat{8 * PackCells::kMaxCarriedBytes} : EntryFormat::of(count);
  const Labels carried{job.values.data, count, uint8_t(job.row_bytes), false, job.values.outer};
  const Tensor sorted = sorted_entries(op_, backend_, count, cells, format, [&](uint64_t* entries) {
    pack_cells(job.locator, format, entries, carries ? carried : Labels{});
  });
  if (carries) {  // The values are now the entries' lowest bytes.
    job.values = op_.rows(sorted);
    job.values.inner = Axes::of_bytes(job.row_bytes);
  }
  backend_.reduce_rows(Runs{{}, count, count, cells, sorted.data_ptr<uint64_t>(), format, carries},
                       {ReduceKind::kSum, job.dtype, job.row_bytes, job.values, job.x, job.x});
}

void Indexer::take(const Tensor& x, const Tensor& values) {
  if (values.numel() == 0) return;
  const int64_t taken_bytes = row_bytes(x) * c10::multiply_integers(entries_);
  if (int64_t(values.nbytes()) == taken_bytes)
    move(x, values, /*is_put=*/false);
  else
    sum_broadcasts(x, values);
}

// Each row of `values` is the sum of the rows that it was broadcast to, among entries and within cells.
void Indexer::sum_broadcasts(const Tensor& x, const Tensor& values) {
  op_.check_differentiable({"x", x});
  Locator<> locator{};
  make_locator(x, locator);
  const Tensor cells = op_.empty(shape_.entries, at::kLong);
  if (row_bytes(x) > 0) backend_.for_each(Locate{locator, cells.data_ptr<int64_t>()}, locator.entries);
  const auto stride_in_values = [&](int64_t dim) {
    Dims one;
    one.add_broadcast(values, dim, shape_.rank(), 1);
    return one.strides[0];
  };

  Dims x_outer, x_inner, out_outer, out_inner, slots;
  for (const int64_t dim : shape_.cell_dims) x_outer.add(x.size(dim), x.stride(dim));
  int64_t spread = 1, per_row = 1;
  for (size_t i = 0; i < shape_.row_dims.size(); ++i) {
    const int64_t dim = shape_.row_dims[i], stride = stride_in_values(shape_.result_dim(i));
    (stride == 0 ? x_outer : x_inner).add(x.size(dim), x.stride(dim));
    if (stride == 0) spread *= x.size(dim);
    if (stride != 0) out_inner.add(x.size(dim), stride);
  }
  for (const bool summed : {false, true})
    for (size_t i = 0; i < entries_.size(); ++i) {
      const int64_t stride = stride_in_values(shape_.position + i);
      if ((stride == 0) != summed) continue;
      slots.add(entries_[i], cells.stride(i));
      if (summed) per_row *= entries_[i];
      if (!summed) out_outer.add(entries_[i], stride);
    }

  const Reduction job{ReduceKind::kSum, dtype_of(x), c10::multiply_integers(x_inner.sizes) * x.element_size(),
                      rows(x, x_outer, x_inner), rows(values, out_outer, out_inner)};
  Choices choices{{}, job.out.count, cells.numel() * spread, per_row * spread, op_.indices(cells), false};
  choices.slot.axes = op_.axes(slots.sizes, slots.strides, cells.element_size());
  if (spread == 1)
    backend_.reduce_rows(choices, job);
  else
    backend_.reduce_rows(Broadcasts{choices, spread}, job);
}

}  // namespace mmops
