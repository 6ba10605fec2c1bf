// The private op with which a step of `generate` chooses each row's experts.
#include "ops/core/precompiled.h"

#include "common/decoding/choose_experts.h"
#include "ops/decoding/shared.h"

namespace mmops::decoding {
namespace {

// Returns the greatest `count` of a softmax of each row, and their experts.
std::tuple<Tensor, Tensor> choose_experts(In logits, int64_t count, bool normalises) {
  const Op op("_choose_experts", {"logits", logits});
  op.check_dim({"logits", logits}, 2, 2);
  op.check_real({"logits", logits});
  const int64_t rows = logits.size(0), experts = logits.size(1);
  TORCH_CHECK(0 < count && count <= experts, op, "cannot choose ", count, " of ", experts, " experts");
  const Backend backend = op.open();
  const bool is_small = experts <= ChooseExperts::kMostExperts && count <= ChooseExperts::kMostChosen;
  if (backend.gpu() && backend.gpu()->architecture >= 80 && is_small && logits.element_size() == 2 &&
      logits.is_contiguous()) {
    const Tensor weights = op.empty({rows, count}, logits.scalar_type()),
                 chosen = op.empty({rows, count}, at::kLong);
    backend.run_on_gpu(ChooseExperts{data_of(logits), data_of(weights), chosen.data_ptr<int64_t>(), rows,
                                     int(experts), int(count), normalises, dtype_of(logits)});
    return {weights, chosen};
  }
  const auto [weights, chosen] = logits.softmax(-1, at::kFloat).topk(count);
  return {(normalises ? weights.div(weights.sum(-1, true)) : weights).to(logits.scalar_type()), chosen};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_for_inference<choose_experts>(
      library,
      "_choose_experts(Tensor logits, int count, bool normalises) -> (Tensor weights, Tensor chosen)");
}

}  // namespace mmops::decoding
