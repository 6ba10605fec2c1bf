#include "ops/core/precompiled.h"

#include "ops/layers/class_blocks.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/sum.h>

#include "common/layers/cross_entropy.h"
#include "ops/layers/dense_product.h"

namespace mmops {
namespace {

// With 151,936 classes of 16 bits, all logits are kept up to 4,800 rows. Keeping none makes four products of
// three.
constexpr int64_t kKeptBytes = int64_t(1408) << 20;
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

class Blocks {
 public:
  struct Block {
    LogitBlock logits;
    Tensor matrix;  // the same memory
    bool is_kept;
  };

  Blocks(const Op& op, const Backend& backend, const LinearHead& head, const Tensor& kept)
      : op_(op),
        head_(head),
        kept_(kept),
        rows_(head.input.size(0)),
        classes_(head.weight.size(0)),
        width_(block_width(backend, classes_, rows_ * head.input.element_size())) {}

  template <class F>
  void for_each(F f) {
    for (int64_t first = 0; first < classes_; first += width_) {
      const int64_t width = std::min(width_, classes_ - first), pitch = round_up(width, kTileClasses);
      const bool is_kept = rows_ * (first + pitch) <= kept_.numel();
      const Tensor matrix =
          is_kept ? kept_.as_strided({rows_, width}, {pitch, 1}, kept_.storage_offset() + rows_ * first)
                  : spare(width, pitch);
      f(Block{{data_of(matrix), rows_, pitch, first, width, classes_, dtype_of(matrix), head_.softcap,
               op_.indices(head_.target), head_.ignore_index},
              matrix,
              is_kept});
    }
  }

  // A matrix that lasts until the next block.
  Tensor spare(int64_t width, int64_t pitch) {
    if (!spare_.defined()) spare_ = op_.empty({rows_ * width_}, head_.input.scalar_type());
    return spare_.as_strided({rows_, width}, {pitch, 1});
  }

  void multiply_out(const Block& block) const {
    multiply_into(block.matrix, head_.input, part(head_.weight, block).t(),
                  head_.bias.defined() ? part(head_.bias, block) : Tensor());
  }

  static Tensor part(const Tensor& by_class, const Block& block) {
    return by_class.narrow(0, block.logits.first, block.logits.width);
  }

 private:
  const Op& op_;
  const LinearHead& head_;
  const Tensor& kept_;
  int64_t rows_, classes_, width_;
  Tensor spare_;
};

}  // namespace

SymInt kept_logits(const LinearHead& head) {
  const SymInt padded_classes = (head.weight.sym_size(0) + (kTileClasses - 1)) / kTileClasses * kTileClasses;
  return (head.input.sym_size(0) * padded_classes).min(kKeptBytes / int64_t(head.input.element_size()));
}

void class_losses(const Op& op, const LinearHead& head, const Tensor& losses, const Tensor& sums,
                  const Tensor& kept) {
  const Backend backend = op.open();
  if (losses.numel() == 0) return;
  Blocks blocks(op, backend, head, kept);
  blocks.for_each([&](const Blocks::Block& block) {
    blocks.multiply_out(block);
    backend.run(ClassLosses{block.logits, data_of(sums), data_of(losses)});
  });
}

void class_gradients(const Op& op, const LinearHead& head, const Tensor& grad, const Tensor& sums,
                     const Tensor& kept, const Tensor& input_grad, const Tensor& weight_grad,
                     const Tensor& bias_grad) {
  const Backend backend = op.open();
  if (grad.numel() == 0) {
    for (const Tensor& gradient : {weight_grad, bias_grad})
      if (gradient.defined()) gradient.zero_();
    return;
  }
  Tensor input_sum;
  if (input_grad.defined())
    input_sum = op.empty(input_grad.sym_sizes(), at::toOpMathType(input_grad.scalar_type())).zero_();
  Blocks blocks(op, backend, head, kept);
  blocks.for_each([&](const Blocks::Block& block) {
    if (!block.is_kept) blocks.multiply_out(block);
    // Kept logits are not overwritten: the graph may be retained.
    const Tensor logit_grad = blocks.spare(block.logits.width, block.logits.pitch);
    backend.run(ClassGradients{block.logits, data_of(sums), data_of(grad), data_of(logit_grad)});
    if (input_sum.defined()) add_product(input_sum, logit_grad, Blocks::part(head.weight, block));
    if (weight_grad.defined()) multiply_into(Blocks::part(weight_grad, block), logit_grad.t(), head.input);
    if (Tensor part; bias_grad.defined()) at::sum_out(part = Blocks::part(bias_grad, block), logit_grad, 0);
  });
  if (input_sum.defined()) input_grad.copy_(input_sum);
}

}  // namespace mmops
