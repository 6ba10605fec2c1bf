#include "ops/core/precompiled.h"

#include "ops/layers/class_blocks.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/sum.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "common/layers/logit_blocks.h"
#include "ops/layers/dense_product.h"
#include "ops/layers/operands.h"

namespace mmops {
namespace {

// With 151,936 classes of 16 bits, all logits are kept up to 5,900 rows. Keeping none makes four products of
// three.
constexpr int64_t kKeptBytes = int64_t(1728) << 20;
// Each block adds to the whole gradient of the input, so there should be few.
constexpr int64_t kBlockBytes = int64_t(288) << 20;
// Blocks are whole tiles of a matrix product, and so also whole vectors.
constexpr int64_t kTileClasses = 256;

// Even blocks. If they can, they have half a tile's width for each SM, so that no product ends in a part of a
// wave: that gains 4% on an H100.
int64_t block_width(const Backend& backend, int64_t classes, int64_t class_bytes) {
  const int64_t most = std::max(kBlockBytes / class_bytes, kTileClasses);
  const int64_t wave = backend.gpu() ? ceil_div(backend.gpu()->sm_count, 2) * kTileClasses : kTileClasses;
  const int64_t unit = wave <= std::min(most, classes) ? wave : kTileClasses, units = ceil_div(classes, unit);
  return ceil_div(units, ceil_div(units, most / unit)) * unit;
}

// How many logits the forward keeps.
SymInt kept_logits(const LinearHead& head) {
  const auto& [input, weight, bias] = head.student;
  const SymInt padded_classes = (weight.sym_size(0) + (kTileClasses - 1)) / kTileClasses * kTileClasses;
  return (input.sym_size(0) * padded_classes * (has_teacher(head.measure) ? 2 : 1))
      .min(kKeptBytes / int64_t(input.element_size()));
}

enum class Walk {
  kFilling,    // the forward, which writes the kept logits
  kReading,    // a backward that leaves them as they are
  kConsuming,  // one that may overwrite them
};

// What `run_backward` tells the kernel. It is in no schema, so that no traced program can consume its logits.
thread_local Walk backward_walk = Walk::kReading;

// Walks the blocks of a head. The teacher's logits are the first to be kept, since its head is usually wider.
//
// The forward comes to the first block last, and a backward comes to it first. So its place in `kept` is idle
// for the rest of the walk, and serves those blocks of the same head that have none.
class Blocks {
 public:
  Blocks(const Op& op, const Backend& backend, const LinearHead& head, const Tensor& kept, Walk walk)
      : op_(op),
        head_(head),
        kept_(kept),
        walk_(walk),
        rows_(head.student.input.size(0)),
        classes_(head.student.weight.size(0)),
        most_(block_width(backend, classes_, rows_ * head.student.input.element_size())),
        kept_classes_(kept.numel() / rows_ / kTileClasses * kTileClasses) {
    if (walk != Walk::kReading && kept_classes_ >= most_)
      (has_teacher(head.measure) ? teachers_spare_ : spare_) = kept;
  }

  // Calls `f` with each block's logits.
  template <class F>
  void for_each(F f) {
    const bool is_taught = has_teacher(head_.measure);
    const int64_t padded = round_up(classes_, kTileClasses);
    for (const Span& block : blocks(kept_classes_ % padded)) {
      block_ = block;
      char* q = is_taught ? data_of(logits(head_.teacher, 0, teachers_spare_)) : nullptr;
      char* p = data_of(students_ = logits(head_.student, is_taught ? padded : 0, spare_));
      if (head_.measure == Measure::kDivergence) std::swap(p, q);
      f(LogitBlock{head_.measure, p, q, rows_, pitch(), block.begin, block.size(), classes_,
                   dtype_of(head_.student.input), head_.softcap, 1 / head_.temperature,
                   is_taught ? Indices{} : op_.indices(head_.target), head_.ignore_index});
    }
  }

  // Where the gradient of the current block's logits may go.
  Tensor gradient() { return walk_ == Walk::kConsuming ? students_ : in_spare(spare_); }

  // The current block's rows.
  Tensor part(const Tensor& by_class) const {
    return by_class.defined() ? by_class.narrow(0, block_.begin, block_.size()) : by_class;
  }

 private:
  // In the order of the walk. One of them ends at `edge`, where the kept logits do. cuBLAS has only slow
  // kernels for a width that is not whole vectors, so the last classes of such a vocabulary are a block of
  // their own.
  std::vector<Span> blocks(int64_t edge) const {
    const bool is_ragged = classes_ * head_.student.input.element_size() % kVecBytes != 0;
    const int64_t even = is_ragged ? classes_ - classes_ % kTileClasses : classes_;
    std::vector<Span> blocks;
    for (int64_t first = 0; first < classes_; first = blocks.back().end)
      blocks.push_back({first, std::min(first + most_, first < edge   ? edge
                                                       : first < even ? even
                                                                      : classes_)});
    if (walk_ == Walk::kFilling) std::reverse(blocks.begin(), blocks.end());
    return blocks;
  }

  int64_t pitch() const { return round_up(block_.size(), kTileClasses); }

  Tensor matrix_at(const Tensor& buffer, int64_t offset) const {
    return buffer.as_strided({rows_, block_.size()}, {pitch(), 1}, buffer.storage_offset() + offset);
  }

  Tensor in_spare(Tensor& spare) const {
    if (!spare.defined()) spare = op_.empty({rows_ * most_}, head_.student.input.scalar_type());
    return matrix_at(spare, 0);
  }

  // `earlier` is the number of classes that come before those of `linear` in `kept`.
  Tensor logits(const Linear& linear, int64_t earlier, Tensor& spare) const {
    const bool has_place = earlier + block_.end <= kept_classes_;
    const Tensor matrix = has_place ? matrix_at(kept_, rows_ * (earlier + block_.begin)) : in_spare(spare);
    if (has_place && walk_ != Walk::kFilling) return matrix;
    if (linear.input.scalar_type() != matrix.scalar_type())
      return matrix.copy_(dense_product(linear.input, part(linear.weight).t()));
    multiply_into(matrix, linear.input, part(linear.weight).t(), part(linear.bias));
    return matrix;
  }

  const Op& op_;
  const LinearHead& head_;
  const Tensor& kept_;
  const Walk walk_;
  const int64_t rows_, classes_, most_, kept_classes_;  // `most_` is the width of a whole block
  Span block_;
  Tensor students_;  // the current block's logits
  Tensor spare_, teachers_spare_;
};

void check_linear(const Op& op, Arg input, Arg weight, int64_t dims) {
  op.check_real(input);
  op.check_dim(input, 1);
  op.check_dim(input, dims, dims);
  op.check_same_rows(weight, input, 1, dims - 1);
}

char* data_or_null(In tensor) { return tensor.defined() ? data_of(tensor) : nullptr; }
Tensor contiguous_or_undefined(In tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

}  // namespace

Op LinearHead::checked(int64_t dims) const {
  const auto& [input, weight, bias] = student;
  const Op op(has_teacher(measure)        ? "linear_kl_div"
              : measure == Measure::kLoss ? "linear_cross_entropy"
                                          : "linear_log_probs",
              {"input", input});
  check_linear(op, {"input", input}, {"linear_weight", weight}, dims);
  TORCH_SYM_CHECK(weight.sym_size(0).sym_gt(0), op,
                  "expected linear_weight to have at least one class, but it has none");
  if (bias.defined()) {
    op.check_device({"linear_bias", bias});
    op.check_same_dtype({"linear_bias", bias}, {"input", input});
    op.check_shape({"linear_bias", bias}, weight.sym_size(0), "an entry for each class");
  }
  if (!has_teacher(measure)) {
    op.check_indices({"target", target});
    op.check_shape({"target", target}, input.sym_sizes().slice(0, dims - 1),
                   "an entry for each row of input");
    op.check_key_count({"target", target});
    return op;
  }
  const Arg teacher_input{"teacher_input", teacher.input}, teacher_weight{"teacher_weight", teacher.weight};
  op.check_device(teacher_input);
  check_linear(op, teacher_input, teacher_weight, dims);
  c10::SymDimVector shape(input.sym_sizes());
  shape.back() = teacher.input.sym_size(-1);
  op.check_shape(teacher_input, shape, "a row for each row of input");
  op.check_shape(teacher_weight, {weight.sym_size(0), shape.back()}, "the classes of linear_weight");
  return op;
}

void check_divisor(const Op& op, const char* name, double value, In input) {
  const double most = 1 / std::sqrt(Range(input).least);  // the kernels multiply two of them
  TORCH_CHECK(1 / most <= value && value <= most, op, "expected ", name, " to be positive, from ", 1 / most,
              " to ", most, ", but it is ", value);
}

Measured measured_shape(const LinearHead& head, bool keep) {
  const Op op = head.checked();
  const at::ScalarType dtype = head.student.input.scalar_type(), wide = at::toOpMathType(dtype);
  const SymInt rows = head.student.input.sym_size(0);
  const bool has_entropy = head.measure == Measure::kLogProbs;
  return {op.empty(rows, wide), has_entropy ? op.empty(rows, wide) : Tensor(),
          has_entropy ? op.empty(rows, at::kLong) : Tensor(),
          op.empty({rows, stored_sums(head.measure)}, wide), op.empty(keep ? kept_logits(head) : 0, dtype)};
}

Measured measure(const LinearHead& head, bool keep) {
  const Measured out = measured_shape(head, keep);
  const Op op = head.checked();
  const Backend backend = op.open();
  if (out.results.numel() == 0) return out;
  Blocks(op, backend, head, out.kept, Walk::kFilling).for_each([&](const LogitBlock& logits) {
    backend.run(FoldClasses{logits, data_of(out.sums), data_of(out.results), data_or_null(out.entropies),
                            reinterpret_cast<int64_t*>(data_or_null(out.likeliest))});
  });
  return out;
}

HeadGradients head_gradients_shape(const LinearHead& head, const Measured& grads, WantedGradients wanted) {
  const Op op = head.checked();
  const Tensor &input = head.student.input, &weight = head.student.weight;
  op.check_device({"sums", grads.sums});
  op.check_shape({"sums", grads.sums}, {input.sym_size(0), stored_sums(head.measure)}, "as the forward gave");
  TORCH_CHECK(grads.sums.scalar_type() == at::toOpMathType(input.scalar_type()), op,
              "expected sums to have the dtype of the results");
  op.check_device({"kept", grads.kept});
  op.check_same_dtype({"kept", grads.kept}, {"input", input});
  for (const Arg grad : {Arg{"grad", grads.results}, {"entropy_grad", grads.entropies}}) {
    if (!grad->defined()) continue;
    op.check_device(grad);
    op.check_shape(grad, input.sym_size(0), "an entry for each row");
    op.check_same_dtype(grad, {"sums", grads.sums});
  }
  const auto gradient = [&](bool is_wanted, SymIntArrayRef shape) {
    return is_wanted ? op.empty(shape, input.scalar_type()) : op.empty({0}, input.scalar_type());
  };
  return {gradient(wanted[0], input.sym_sizes()), gradient(wanted[1], weight.sym_sizes()),
          gradient(wanted[2], weight.sym_size(0))};
}

HeadGradients head_gradients(const LinearHead& head, const Measured& grads, WantedGradients wanted) {
  const HeadGradients gradients = head_gradients_shape(head, grads, wanted);
  const Tensor &input_grad = std::get<0>(gradients), &weight_grad = std::get<1>(gradients),
               &bias_grad = std::get<2>(gradients), &input = head.student.input;
  const Op op = head.checked();
  const Backend backend = op.open();
  if (input.size(0) == 0) return {input_grad, weight_grad.zero_(), bias_grad.zero_()};

  // The kernels need `kept` contiguous and aligned. If it is not, all the logits are recomputed.
  const bool is_usable =
      grads.kept.is_contiguous() && reinterpret_cast<uintptr_t>(data_of(grads.kept)) % kVecBytes == 0;
  const Tensor kept = is_usable ? grads.kept : grads.kept.new_empty({0}), sums = grads.sums.contiguous();
  const Tensor grad = contiguous_or_undefined(grads.results),
               entropy_grad = contiguous_or_undefined(grads.entropies);
  const Tensor input_sum = op.empty(input_grad.sym_sizes(), sums.scalar_type()).zero_();
  Blocks blocks(op, backend, head, kept, backward_walk);
  blocks.for_each([&](const LogitBlock& logits) {
    const Tensor logit_grad = blocks.gradient();
    backend.run(ClassGradients{logits, data_of(sums), data_or_null(grad), data_or_null(entropy_grad),
                               data_of(logit_grad)});
    if (wanted[0]) add_product(input_sum, logit_grad, blocks.part(head.student.weight));
    if (wanted[1]) multiply_into(blocks.part(weight_grad), logit_grad.t(), input);
    if (Tensor part; wanted[2]) at::sum_out(part = blocks.part(bias_grad), logit_grad, 0);
  });
  input_grad.copy_(input_sum);
  return gradients;
}

Tensors run_backward(const Backward& backward, c10::function_ref<HeadGradients()> call_op) {
  // Tracers, dispatch modes and batched gradients all count as subclasses here.
  const bool is_last_use = !torch::autograd::get_current_graph_task_keep_graph() &&
                           !at::areAnyTensorSubclassLike(backward.grads) &&
                           !at::areAnyTensorSubclassLike(backward.saved.tensors);
  // If this backward fails halfway, autograd must refuse another.
  if (is_last_use) backward.saved.tensors.back().unsafeGetTensorImpl()->bump_version();
  backward_walk = is_last_use ? Walk::kConsuming : Walk::kReading;
  const auto reset = c10::make_scope_exit([] { backward_walk = Walk::kReading; });
  const HeadGradients gradients = call_op();
  Tensors needed{std::get<0>(gradients), std::get<1>(gradients), std::get<2>(gradients)};
  needed.resize(backward.needs.size());
  for (size_t i = 0; i < needed.size(); ++i)
    if (!backward.needs[i]) needed[i].reset();
  return needed;
}

void refuse_forward_mode(const char* op, at::TensorList inputs) {
  TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent(inputs), "mmops::", op, " has no forward-mode derivative");
}

// `torch.func.grad` records every backward, so only the use of that record is refused.
HeadGradients without_derivative(at::TensorList inputs, const HeadGradients& gradients) {
  constexpr auto kRefusal = "mmops::linear_log_probs and mmops::linear_kl_div have no second derivative";
  TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent(inputs), kRefusal);
  if (History history{"MmopsHeadBackwardBackward", inputs})
    history.record({std::get<0>(gradients), std::get<1>(gradients), std::get<2>(gradients)}, {},
                   [](const Backward&) -> Tensors { C10_THROW_ERROR(NotImplementedError, kRefusal); });
  return gradients;
}

}  // namespace mmops
