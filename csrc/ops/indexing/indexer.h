// Turns an indexed write, or its adjoint, into jobs. index_shape.h has checked its shapes.
#pragma once

#include "common/map/index_steps.h"
#include "ops/indexing/index_shape.h"

namespace mmops {

class Indexer {
 public:
  // Checks the arguments and opens the backend.
  Indexer(const Op& op, const Tensor& x, const IndexList& indices, SymIntArrayRef values);

  // `x` must have the shape of the one that the constructor was given.
  void put(const Tensor& x, const Tensor& values, bool accumulate, bool allow_atomics);
  void take(const Tensor& x, const Tensor& values);

 private:
  // Some dimensions of a tensor, in the order in which they are to be walked.
  struct Dims {
    c10::DimVector sizes, strides;

    void add(int64_t size, int64_t stride) {
      sizes.push_back(size);
      strides.push_back(stride);
    }
    void add_broadcast(const Tensor& tensor, int64_t dim, int64_t rank, int64_t size);
  };

  Rows rows(const Tensor& tensor, const Dims& outer, const Dims& inner) const;
  // The first `batch_dims` dimensions that are not indexed count as leading dimensions, not as part of a row.
  Rows cell_rows(const Tensor& x, size_t batch_dims = 0) const;
  Rows entry_rows(const Tensor& x, const Tensor& values, size_t batch_dims = 0) const;
  int64_t row_bytes(const Tensor& x, size_t batch_dims = 0) const;
  size_t batch_dims(const Tensor& x) const;

  void put_by_mask(const Tensor& x, const Tensor& values, bool accumulate);
  template <int kCapacity = kMaxAxes>
  void move(const Tensor& x, const Tensor& values, bool is_put);
  void add(const Tensor& x, const Tensor& values, bool allow_atomics);
  void sum_broadcasts(const Tensor& x, const Tensor& values);

  template <int kCapacity>
  void make_locator(const Tensor& x, Locator<kCapacity>& locator);
  template <int kCapacity>
  void pack_cells(const Locator<kCapacity>& locator, EntryFormat format, uint64_t* entries,
                  const Labels& carried = {});

  const Op& op_;
  IndexList indices_;
  IndexShape shape_;
  at::IntArrayRef entries_;
  Backend backend_;
  std::vector<Tensor> held_;  // what a locator points into
};

}  // namespace mmops
