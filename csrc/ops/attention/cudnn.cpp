// Attention by cuDNN.
#include "ops/core/precompiled.h"

#include "cuda/runtime/cudnn_attention.h"
#include "ops/attention/pass.h"
#include "ops/layout/ops.h"

namespace mmops::attention {

#ifndef MMOPS_WITH_CUDNN
bool is_cudnn_built() { return false; }
std::optional<Results> Pass::by_cudnn(const Operands&) const { return std::nullopt; }
#else
bool is_cudnn_built() { return true; }

std::optional<Results> Pass::by_cudnn(const Operands& given) const {
  const std::optional<Bucket> bucket = bucket_for(sizes, given.is_backward());
  if (!bucket) return std::nullopt;
  // Backward may find a gradient's rows by the offsets of its input, so the two must lie alike.
  const auto laid_out = [&](In tensor) {
    return given.is_backward() && !tensor.is_contiguous() ? dense_copy(op, backend, tensor) : tensor;
  };
  const Operands operands = given.map(laid_out, laid_out);
  const auto& [q, k, v, grad, out, lse] = operands;
  const int64_t width = q.size(2);
  const Heads of_q = heads_of(q), of_k = heads_of(k), of_v = heads_of(v);

  CudnnAttention job{};
  job.shape = {q.get_device(),
               operands.is_backward(),
               q.scalar_type() == at::kBFloat16,
               sizes.band.is_causal(),
               sizes.band.left + 1 < bucket->length ? sizes.band.left + 1 : 0,
               bucket->sequences,
               bucket->length,
               sizes.heads,
               sizes.kv_heads,
               width,
               {of_q.row_stride, of_k.row_stride, of_v.row_stride, sizes.heads * width, sizes.heads},
               {of_q.head_stride, of_k.head_stride, of_v.head_stride}};
  // Its backward is silently wrong from element 2^31 of a tensor on, though its offsets have 64 bits.
  const int64_t pitch = std::max({of_q.row_stride, of_k.row_stride, of_v.row_stride, sizes.heads * width});
  if (sizes.tokens * pitch > INT32_MAX || !cuda::has_plan(job.shape)) return std::nullopt;

  job.lists.capacity = bucket->runs(sizes) * bucket->sequences;
  const Tensor lengths = op.empty({job.lists.capacity}, at::kInt),
               scaled = op.empty({CheckSequences::kMaxPitches, job.lists.scaled_size()}, at::kLong);
  job.lists.lengths = lengths.mutable_data_ptr<int32_t>(),
  job.lists.scaled = scaled.mutable_data_ptr<int64_t>();
  std::copy_n(job.shape.pitches, CheckSequences::kMaxPitches, job.lists.pitches);
  const Results results = empty_results(operands);
  check_sequences(job.lists, results);

  job.tokens = sizes.tokens, job.scale = scale;
  job.q = data_of(q), job.k = data_of(k), job.v = data_of(v);
  if (operands.is_backward()) {
    job.grad = data_of(grad), job.out = data_of(out), job.lse = data_of(lse);
    job.q_grad = data_of(results.of_q), job.k_grad = data_of(results.of_k),
    job.v_grad = data_of(results.of_v);
  } else {
    job.out = data_of(results.of_q), job.lse = data_of(results.lse);
  }
  backend.run_on_gpu(job);
  return results;
}
#endif

}  // namespace mmops::attention
