#include "ops/core/precompiled.h"

#include "ops/core/legacy_vmap.h"

#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/core/functional.h>
#include <ATen/ops/_add_batch_dim.h>
#include <ATen/ops/_remove_batch_dim.h>
#include <ATen/ops/stack.h>

namespace mmops {
namespace {

using at::Tensor;
using c10::IValue;

// The innermost vmap that any argument is batched by.
struct Batch {
  int64_t level = -1, size = 0;

  void include(const Tensor& tensor) {
    const at::BatchedTensorImpl* batched = at::maybeGetBatchedImpl(tensor);
    if (!batched || batched->bdims().back().level() <= level) return;
    level = batched->bdims().back().level();
    size = batched->value().size(batched->bdims().back().dim());
  }

  bool covers(const Tensor& tensor) const {
    const at::BatchedTensorImpl* batched = at::maybeGetBatchedImpl(tensor);
    return batched && batched->bdims().back().level() == level;
  }

  Tensor sample(const Tensor& tensor, int64_t i) const {
    return covers(tensor) ? at::_remove_batch_dim(tensor, level, size, 0).select(0, i) : tensor;
  }

  Tensor join(at::TensorList samples) const { return at::_add_batch_dim(at::stack(samples), 0, level); }
};

std::vector<Tensor> tensors_in(const IValue& value) {
  if (value.isTensor()) return {value.toTensor()};
  return value.isTensorList() ? value.toTensorVector() : std::vector<Tensor>{};
}

// `value`, with `tensors` in place of its own.
IValue with_tensors(const IValue& value, const std::vector<Tensor>& tensors) {
  return value.isTensorList() ? IValue(tensors) : value.isTensor() ? IValue(tensors[0]) : value;
}

}  // namespace

void call_per_sample(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const std::vector<IValue> inputs = torch::jit::pop(*stack, arguments.size());
  Batch batch;
  for (const IValue& input : inputs)
    for (const Tensor& tensor : tensors_in(input)) batch.include(tensor);
  TORCH_CHECK(batch.size > 0, "vmap of ", op.schema().name(), ": the batch must not be empty");
  for (size_t i = 0; i < inputs.size(); ++i)
    TORCH_CHECK(!arguments[i].alias_info() || batch.covers(inputs[i].toTensor()), "vmap of ",
                op.schema().name(), ": every sample would write to the same ", arguments[i].name(),
                ": batch it too");

  std::vector<torch::jit::Stack> calls(batch.size);
  for (int64_t i = 0; i < batch.size; ++i) {
    const auto sample = [&](const Tensor& tensor) { return batch.sample(tensor, i); };
    for (const IValue& input : inputs)
      calls[i].push_back(with_tensors(input, c10::fmap(tensors_in(input), sample)));
    op.callBoxed(calls[i]);
  }

  for (size_t r = 0; r < calls[0].size(); ++r) {
    const auto results = c10::fmap(calls, [&](const torch::jit::Stack& call) { return tensors_in(call[r]); });
    std::vector<Tensor> joined(results[0].size());
    for (size_t t = 0; t < joined.size(); ++t)
      joined[t] = batch.join(c10::fmap(results, [&](const auto& tensors) { return tensors[t]; }));
    stack->push_back(with_tensors(calls[0][r], joined));
  }
}

}  // namespace mmops
