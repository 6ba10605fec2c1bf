// See interleave.h. A thread keeps to one column of the target, and so to one source. A warp's writes are
// contiguous, and its reads share their sectors with the thread's next ones, through L1.
#include "common/copy/interleave.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/memory.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = Interleave::kColumns;
constexpr int kRowsPerThread = 16;

template <class Element>
__global__ void __launch_bounds__(kThreads, kMinBlocks)
    interleave_kernel(const __grid_constant__ Interleave job) {
  pdl_wait();
  const int columns = job.count * job.inner, rows_per_pass = kThreads / columns;
  if (threadIdx.x >= rows_per_pass * columns) return;
  const int column = threadIdx.x % columns, position = column % job.inner;
  const uint32_t first_row = blockIdx.x * rows_per_pass * kRowsPerThread + threadIdx.x / columns;
  const Interleave::Source source = job.sources[column / job.inner];

  Element elements[kRowsPerThread];
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const uint32_t row = min<uint32_t>(first_row + i * rows_per_pass, job.rows - 1);
    elements[i] = load<Element>(job.address(source, row * job.inner + position));
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const uint32_t row = first_row + i * rows_per_pass;
    if (row < job.rows) store(job.target + row * job.pitch + column * sizeof(Element), elements[i]);
  }
}

}  // namespace

void run(const Interleave& job, const Context& context) {
  const int rows_per_block = kThreads / (job.count * job.inner) * kRowsPerThread;
  with_width(job.element_bytes, [&](auto width) {
    launch(interleave_kernel<RawVec<width>>, {ceil_div(job.rows, rows_per_block), kThreads}, context, job);
  });
}

}  // namespace mmops::cuda
