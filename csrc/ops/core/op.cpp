#include "ops/core/precompiled.h"

#include "ops/core/op.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_cpu_dispatch.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/accumulate.h>
#include <c10/util/safe_numerics.h>

#include "cuda/runtime/tensors.h"
#include "ops/core/overlap.h"

namespace mmops {
namespace {

std::optional<Dtype> summable_dtype(at::ScalarType type) {
  switch (type) {
    case at::kHalf: return Dtype::kHalf;
    case at::kBFloat16: return Dtype::kBFloat16;
    case at::kFloat: return Dtype::kFloat;
    case at::kDouble: return Dtype::kDouble;
    case at::kComplexFloat: return Dtype::kComplexFloat;
    case at::kComplexDouble: return Dtype::kComplexDouble;
    case at::kChar: return Dtype::kInt8;
    case at::kByte: return Dtype::kUInt8;
    case at::kShort: return Dtype::kInt16;
    case at::kInt: return Dtype::kInt32;
    case at::kLong: return Dtype::kInt64;
    case at::kBool: return Dtype::kBool;
    default: return std::nullopt;
  }
}

// The `bytes` from a tensor's first element, and as much of the vectors at their ends as its storage holds.
Bounds bounds_of(const Tensor& tensor, int64_t bytes) {
  const char* first = data_of(tensor);
  const int64_t before = tensor.storage_offset() * tensor.element_size(),
                after = int64_t(tensor.storage().nbytes()) - before - bytes;
  const uintptr_t address = reinterpret_cast<uintptr_t>(first);
  return {first - std::min<int64_t>(address % kVecBytes, before),
          first + bytes + std::min<int64_t>(-(address + bytes) % kVecBytes, after)};
}

// With unbacked sizes this defers the comparison to run time.
bool same_shape(SymIntArrayRef a, SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const SymInt& x, const SymInt& y) {
    return x.sym_eq(y).expect_true(__FILE__, __LINE__);
  });
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Arg& arg) {
  stream << arg.name;
  return arg.position < 0 ? stream : stream << '[' << arg.position << ']';
}

std::ostream& operator<<(std::ostream& stream, const Op& op) {
  return stream << "mmops::" << op.name_ << ": ";
}

bool is_addressable(at::IntArrayRef sizes, int64_t element_bytes) {
  uint64_t bytes = element_bytes;
  for (const int64_t size : sizes)
    if (c10::mul_overflows(bytes, uint64_t(std::max<int64_t>(size, 1)), &bytes)) return false;
  return bytes < kMaxBytes;
}

Op::Op(const char* name, Arg lead) : name_(name), lead_(lead.name) {
  check_dense(lead);
  device_ = lead->device();
}

void Op::check_dense(Arg arg) const {
  TORCH_CHECK(arg->defined(), *this, "expected ", arg, " to be a tensor, but it is None");
  TORCH_CHECK(!arg->is_quantized(), *this, "expected ", arg, " not to be quantized, but it has dtype ",
              arg->scalar_type(), "; pass its int_repr() or dequantize it");
  TORCH_CHECK(arg->layout() == at::kStrided, *this, "expected ", arg, " to be dense, but it has layout ",
              arg->layout());
  if (at::isTensorSubclassLike(arg.tensor)) return;  // it has no memory of its own

  const int64_t element_bytes = arg->element_size(), offset = arg->storage_offset();
  const size_t held = arg->storage().nbytes(), end = (offset + arg->numel()) * uint64_t(element_bytes);
  if (arg->numel() > 0 && arg->is_contiguous() && end <= held) return;
  TORCH_CHECK(is_addressable(arg->sizes(), element_bytes), *this, "expected the dimensions of ", arg,
              " to span fewer than 2^55 bytes, but it has shape ", arg->sizes());
  const size_t needed = at::detail::computeStorageNbytes(arg->sizes(), arg->strides(), element_bytes, offset);
  TORCH_CHECK(needed <= held, *this, "expected the storage of ", arg, " to hold ", needed,
              " bytes, but it holds ", held, ": it was freed or shrunk, as FSDP does outside a forward");
}

void Op::check_device(Arg arg) const {
  check_dense(arg);
  TORCH_CHECK(arg->device() == device_, *this, "expected ", arg, " on ", device_, ", like ", lead_,
              ", but it is on ", arg->device());
}

void Op::check_dim(Arg arg, int64_t least, int64_t most) const {
  TORCH_CHECK(least <= arg->dim() && arg->dim() <= most, *this, "expected ", arg, " to have ",
              most == INT64_MAX ? "at least " : "", least,
              most == INT64_MAX || most == least ? "" : c10::str(" to ", most),
              " dimension(s), but it has shape ", arg->sym_sizes());
}

void Op::check_same_dtype(Arg arg, Arg model) const {
  TORCH_CHECK(arg->scalar_type() == model->scalar_type(), *this, "expected ", arg, " to have the dtype of ",
              model, ", ", model->scalar_type(), ", but it has ", arg->scalar_type());
}

void Op::check_same_rows(Arg arg, Arg model, int64_t arg_leading, int64_t model_leading) const {
  check_device(arg);
  check_dim(arg, arg_leading);
  check_same_dtype(arg, model);
  const SymIntArrayRef expected = model->sym_sizes().slice(model_leading);
  TORCH_CHECK(same_shape(arg->sym_sizes().slice(arg_leading), expected), *this, "expected ", arg,
              " to have rows of shape ", expected, ", like ", model, ", but it has shape ", arg->sym_sizes());
}

void Op::check_shape(Arg arg, SymIntArrayRef expected, const char* why) const {
  TORCH_CHECK(same_shape(arg->sym_sizes(), expected), *this, "expected ", arg, " to have shape ", expected,
              " (", why, "), but it has shape ", arg->sym_sizes());
}

void Op::check_indices(Arg arg) const {
  check_device(arg);
  TORCH_CHECK(arg->scalar_type() == at::kInt || arg->scalar_type() == at::kLong, *this, "expected ", arg,
              " to be int32 or int64, but it is ", arg->scalar_type());
}

void Op::check_labels(Arg arg) const {
  check_device(arg);
  TORCH_CHECK(c10::isIntegralType(arg->scalar_type(), /*includeBool=*/true), *this, "expected ", arg,
              " to be bool or an integer type, but it is ", arg->scalar_type());
}

void Op::check_summable(Arg arg) const {
  TORCH_CHECK(
      summable_dtype(arg->scalar_type()) && arg->scalar_type() != at::kBool, *this, "cannot sum ", arg,
      " of dtype ", arg->scalar_type(),
      ": expected float16, bfloat16, float32, float64, complex64, complex128, a signed integer or uint8");
}

void Op::check_differentiable(Arg arg) const {
  check_summable(arg);
  TORCH_CHECK(arg->is_floating_point() || arg->is_complex(), *this, "expected ", arg,
              " to be floating point or complex, but it is ", arg->scalar_type());
}

void Op::check_real(Arg arg) const {
  TORCH_CHECK(arg->is_floating_point() && summable_dtype(arg->scalar_type()), *this, "expected ", arg,
              " to be float16, bfloat16, float32 or float64, but it is ", arg->scalar_type());
}

void Op::check_weights(Arg weights, Arg rows, SymIntArrayRef shape, const char* why) const {
  check_device(weights);
  check_shape(weights, shape, why);
  const bool takes_float32 = !c10::isIntegralType(rows->scalar_type(), /*includeBool=*/true);
  TORCH_CHECK(weights->scalar_type() == rows->scalar_type() ||
                  (takes_float32 && weights->scalar_type() == at::kFloat),
              *this, "expected ", weights, " to have the dtype of ", rows, ", ", rows->scalar_type(),
              takes_float32 ? ", or float32" : "", ", but it has ", weights->scalar_type());
}

void Op::check_key_count(Arg arg) const {
  // A symbolic count is left to the kernel: a guard on it would narrow an exported program's sizes.
  const int64_t count = arg->sym_numel().maybe_as_int().value_or(0);
  TORCH_CHECK(count <= kMaxKeys, *this, "expected ", arg, " to have fewer than 2^31 elements, but it has ",
              count);
}

bool Op::is_capturing() const {
#ifdef MMOPS_WITH_CUDA
  if (device_.is_cuda()) return cuda::is_capturing();
#endif
  return false;
}

void Op::check_not_capturing(const Tensor& tensor, const char* what) const {
  const bool is_traced = tensor.key_set().has(c10::DispatchKey::Python);
  TORCH_CHECK(is_traced || !is_capturing(), *this, what,
              " cannot be used while a CUDA graph is captured; move them to ", device_, " first");
}

void Op::check_writable(Arg arg, std::initializer_list<Arg> inputs) const {
  TORCH_CHECK(!may_overlap_itself(arg.tensor), *this, "cannot write to ", arg,
              ": several of its elements may share one memory location; clone it first");
  for (const Arg& input : inputs) {
    const auto overlap = at::get_overlap_status(arg.tensor, input.tensor);
    TORCH_CHECK(overlap != at::MemOverlapStatus::Partial && overlap != at::MemOverlapStatus::Full, *this,
                "cannot write to ", arg, ": it shares memory with ", input, "; clone that first");
  }
  arg->mutable_data_ptr();  // unshares a copy-on-write tensor
}

Axes Op::axes(at::IntArrayRef sizes, at::IntArrayRef strides, int64_t element_bytes, Axes axes) const {
  for (int64_t dim = int64_t(sizes.size()) - 1; dim >= 0; --dim)
    TORCH_CHECK(sizes[dim] <= 1 || axes.push(sizes[dim], strides[dim] * element_bytes), *this, "sizes ",
                sizes, " with strides ", strides, " do not merge into ", kMaxAxes - 1,
                " dimensions or fewer; make that tensor contiguous");
  return axes;
}

Rows Op::rows(const Tensor& tensor, int64_t leading) const {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  return rows(tensor, sizes.slice(0, leading), strides.slice(0, leading), sizes.slice(leading),
              strides.slice(leading));
}

Rows Op::rows(const Tensor& tensor, at::IntArrayRef outer_sizes, at::IntArrayRef outer_strides,
              at::IntArrayRef inner_sizes, at::IntArrayRef inner_strides) const {
  const int64_t bytes = tensor.element_size();
  Rows rows{data_of(tensor),
            c10::multiply_integers(outer_sizes),
            {},
            axes(outer_sizes, outer_strides, bytes),
            axes(inner_sizes, inner_strides, bytes, Axes::of_bytes(bytes))};
  if (rows) rows.bounds = bounds_of(tensor, rows.outer.reach() + rows.inner.reach() + 1);
  return rows;
}

Indices Op::indices(const Tensor& tensor) const {
  return {data_of(tensor), tensor.numel(), tensor.scalar_type() == at::kLong,
          axes(tensor.sizes(), tensor.strides(), tensor.element_size())};
}

Labels Op::labels(const Tensor& tensor) const {
  return {data_of(tensor), tensor.numel(), uint8_t(tensor.element_size()),
          c10::isSignedType(tensor.scalar_type()),
          axes(tensor.sizes(), tensor.strides(), tensor.element_size())};
}

Weights Op::weights(const OptionalTensor& tensor) const {
  if (!given(tensor)) return {};
  return {data_of(*tensor), tensor->numel(), tensor->scalar_type() == at::kFloat,
          axes(tensor->sizes(), tensor->strides(), tensor->element_size())};
}

Tensor Op::empty(SymIntArrayRef shape, at::ScalarType dtype) const {
#ifdef MMOPS_WITH_CUDA
  if (device_.is_cuda()) return cuda::empty(C10_AS_INTARRAYREF_SLOW(shape), dtype, device_);
#endif
  if (device_.is_cpu()) return at::cpu::empty_symint(shape, dtype);
  return at::empty_symint(shape, at::TensorOptions(device_).dtype(dtype));
}

Tensor Op::empty_like(const Tensor& model) const {
#ifdef MMOPS_WITH_CUDA
  if (device_.is_cuda() && model.is_non_overlapping_and_dense())
    return cuda::empty_strided(model.sizes(), model.strides(), model.scalar_type(), device_);
#endif
  return at::empty_like(model);
}

Tensor Op::empty_rows(SymIntArrayRef leading, const Tensor& model, int64_t model_leading) const {
  c10::SymDimVector shape(leading);
  shape.append(model.sym_sizes().begin() + model_leading, model.sym_sizes().end());
  return empty(shape, model.scalar_type());
}

// Never a mutable pointer: that would copy a copy-on-write input.
char* data_of(const Tensor& tensor) { return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())); }

int64_t row_bytes(const Tensor& tensor, int64_t leading) {
  return c10::multiply_integers(tensor.sizes().slice(leading)) * tensor.element_size();
}

Dtype dtype_of(const Tensor& tensor) { return summable_dtype(tensor.scalar_type()).value(); }

Tensor as_stored_in(const Tensor& target, const Tensor& input) {
  const Tensor value = apart_from(target, input);
  if (value.is_conj() == target.is_conj() && value.is_neg() == target.is_neg()) return value;
  Tensor stored = target.is_conj() ? value.conj() : value;
  if (target.is_neg()) stored = stored._neg_view();
  return stored.resolve_conj().resolve_neg();
}

}  // namespace mmops
