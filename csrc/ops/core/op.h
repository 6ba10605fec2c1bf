// What every op starts with: checking its arguments, viewing them for a kernel, allocating its results.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/core/backend.h"

namespace mmops {

using at::Tensor;
using c10::SymInt;
using c10::SymIntArrayRef;
using OptionalTensor = std::optional<Tensor>;

// Whether a tensor of this shape is below kMaxBytes, if its empty dimensions had one entry each.
bool is_addressable(at::IntArrayRef sizes, int64_t element_bytes);

inline bool given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

// An argument, with its name for error messages.
struct Arg {
  const char* name;
  const Tensor& tensor;
  int64_t position = -1;  // within a list

  const Tensor* operator->() const { return &tensor; }
};

std::ostream& operator<<(std::ostream& stream, const Arg& arg);

// One call of an op. Every check names the op, the argument, what was expected and what came, and takes
// symbolic sizes, so that one shape function serves Meta, CPU and CUDA.
class Op {
 public:
  // The call runs on the device of `lead`.
  Op(const char* name, Arg lead);

  friend std::ostream& operator<<(std::ostream& stream, const Op& op);

  // That `arg` is a dense, unquantized tensor, with memory behind all its elements.
  void check_dense(Arg arg) const;
  void check_device(Arg arg) const;  // dense, and on the device
  void check_dim(Arg arg, int64_t least, int64_t most = INT64_MAX) const;
  void check_same_dtype(Arg arg, Arg model) const;
  // That `arg` has the dtype of `model`, and that their rows, after the leading dimensions, have one shape.
  void check_same_rows(Arg arg, Arg model, int64_t arg_leading = 1, int64_t model_leading = 1) const;
  // `why` says where the expected shape comes from.
  void check_shape(Arg arg, SymIntArrayRef expected, const char* why) const;
  void check_indices(Arg arg) const;  // int32 or int64, on the device
  void check_labels(Arg arg) const;   // bool or any integer, on the device
  void check_summable(Arg arg) const;
  void check_differentiable(Arg arg) const;  // summable, and not an integer
  void check_real(Arg arg) const;            // float16, bfloat16, float32 or float64
  void check_weights(Arg weights, Arg rows, SymIntArrayRef shape, const char* why) const;
  void check_key_count(Arg arg) const;  // fewer than 2^31 elements
  bool is_capturing() const;            // whether the call is being captured in a CUDA graph
  // Before `tensor`, described as `what`, is copied from the host.
  void check_not_capturing(const Tensor& tensor, const char* what) const;
  // For an in-place kernel. It refuses the overlap with an input that PyTorch would; `apart_from` takes care
  // of the rest. Meta tensors have no memory to compare, so shape functions do not call it.
  void check_writable(Arg arg, std::initializer_list<Arg> inputs) const;

  // Views of real tensors. The first `leading` dimensions number the rows.
  Rows rows(const Tensor& tensor, int64_t leading = 1) const;
  Rows rows(const Tensor& tensor, at::IntArrayRef outer_sizes, at::IntArrayRef outer_strides,
            at::IntArrayRef inner_sizes, at::IntArrayRef inner_strides) const;
  Indices indices(const Tensor& tensor) const;
  Labels labels(const Tensor& tensor) const;
  Weights weights(const OptionalTensor& tensor) const;
  Axes axes(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t element_bytes, Axes inner = {}) const;

  Tensor empty(SymIntArrayRef shape, at::ScalarType dtype) const;
  // Dense, with the shape of `model` and the order of its strides.
  Tensor empty_like(const Tensor& model) const;
  // Contiguous rows like those of `model`, numbered by `leading`.
  Tensor empty_rows(SymIntArrayRef leading, const Tensor& model, int64_t model_leading = 1) const;

  // Makes the device current, and raises any fault that an earlier call left there.
  Backend open() const { return {name_, device_}; }

 private:
  const char *name_, *lead_;
  c10::Device device_ = c10::kCPU;
};

// The address of the first element, not a size.
char* data_of(const Tensor& tensor);
int64_t row_bytes(const Tensor& tensor, int64_t leading = 1);
Dtype dtype_of(const Tensor& tensor);

// Note [Lazy conjugates and negatives]
// The dispatcher resolves these for functional ops. Its fallback for in-place ops needs one mutable argument
// that is also returned, so ours fall through and store raw bits: this gives the bits that make `target`
// read as `input`. Writing to `target` does not change them.
Tensor as_stored_in(const Tensor& target, const Tensor& input);

}  // namespace mmops
