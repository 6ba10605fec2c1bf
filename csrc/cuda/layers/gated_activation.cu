// The gated activation, forward and backward. Each thread takes a few vectors of each operand.
#include "common/layers/gated_activation.h"
#include "cuda/layers/arithmetic.cuh"
#include "cuda/layers/policy.h"

namespace mmops::cuda {
namespace {

constexpr int kThreads = layers::kGateThreads, kVecs = layers::kGateVecs;

template <class Job, class T, int kSize>
__global__ void __launch_bounds__(kThreads)
    gate_kernel(const __grid_constant__ Job job, WideDivmod row_vecs) {
  using Acc = Accumulator<T>;
  using Elements = Vec<T, kSize>;
  const auto& space = job.space;
  Elements inputs[kVecs][Job::kInputs];
  char* outputs[kVecs][Job::kOutputs] = {};

  pdl_wait();
#pragma unroll
  for (int v = 0; v < kVecs; ++v) {
    const int64_t item = (int64_t(blockIdx.x) * kVecs + v) * kThreads + threadIdx.x;
    if (item >= space.rows * row_vecs.divisor()) continue;
    const int64_t row = row_vecs.div(item), vec = item - row * row_vecs.divisor();
    const auto starts = space[row];
    const auto address = [&](int i) {
      return starts.of[i] + vec * (kSize > 1 ? sizeof(Elements) : space.column_strides[i]);
    };
    for (int i = 0; i < Job::kInputs; ++i) inputs[v][i] = Elements::load_from(address(Job::kOutputs + i));
    for (int i = 0; i < Job::kOutputs; ++i) outputs[v][i] = address(i);
  }

  visit_activation(job.activation, [&](auto kind) {
#pragma unroll
    for (int v = 0; v < kVecs; ++v) {
      if (!outputs[v][0]) continue;
      Acc results[kSize][Job::kOutputs];
#pragma unroll
      for (int e = 0; e < kSize; ++e) {
        Acc in[Job::kInputs];
        for (int i = 0; i < Job::kInputs; ++i) in[i] = inputs[v][i][e];
        Job::apply(activate<decltype(kind)::value, Math<T>>(in[0]), in, results[e]);
      }
#pragma unroll
      for (int i = 0; i < Job::kOutputs; ++i)
        store(outputs[v][i], Elements::of([&](int e) { return results[e][i]; }).bits);
    }
  });
}

template <class Job>
void launch_gate(const Job& job, const Context& context) {
  visit_float(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    with_vector_size<T>(job.space.vector_size(sizeof(T)), [&](auto size) {
      const int64_t row_vecs = job.space.columns / size, items = job.space.rows * row_vecs;
      launch(gate_kernel<Job, T, size>, {ceil_div(items, kThreads * kVecs), kThreads}, context, job,
             WideDivmod(row_vecs, items));
    });
  });
}

}  // namespace

void run(const GateForward& job, const Context& context) { launch_gate(job, context); }
void run(const GateBackward& job, const Context& context) { launch_gate(job, context); }
void run(const GateAndBackward& job, const Context& context) { launch_gate(job, context); }

}  // namespace mmops::cuda
