// A thread takes two vectors of a row: one of each half, or two neighbours if pairs are interleaved. Either
// way it holds both channels of each of its pairs. It does so in several heads, which share their tables.
#include "common/layers/rotary.h"
#include "cuda/layers/arithmetic.cuh"
#include "cuda/layers/policy.h"

namespace mmops::cuda {
namespace {

constexpr int kThreads = layers::kRotaryThreads, kHeads = layers::kRotaryHeads;

// Threads are numbered by their place in a row, then by their first head, and then by the other axes.
struct Params {
  Rotary job;               // less the axis of the heads
  RowSpace<4>::Axis heads;  // the innermost axis along which the tables do not change
  int64_t pairs;            // of vectors. The threads of a row after that many each copy a vector.
  WideDivmod row_threads, first_heads;
  int64_t threads;

  Params(const Rotary& whole, int vector_size) : job(whole), heads{}, pairs(whole.turned / 2 / vector_size) {
    RowSpace<4>& space = job.space;
    for (int a = 0; a < space.rank; ++a) {
      if (space.axes[a].strides[Rotary::kCos] != 0 || space.axes[a].strides[Rotary::kSin] != 0) continue;
      heads = space.remove(a);
      break;
    }
    const int64_t per_row = space.columns / vector_size - pairs,
                  firsts = ceil_div(heads.extent.divisor(), kHeads);
    threads = per_row * firsts * space.rows;
    row_threads = {per_row, threads};
    first_heads = {firsts, threads};
  }
};

template <class T, class Table, int kSize, bool kIsInterleaved>
__global__ void __launch_bounds__(kThreads) rotary_kernel(const __grid_constant__ Params params) {
  using Acc = Accumulator<T>;
  using Elements = Vec<T, kSize>;
  constexpr int kPartner =
      kIsInterleaved ? 1 : kSize;  // XOR with this pairs up the thread's 2 * kSize elements
  const Rotary& job = params.job;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread >= params.threads) return;
  const int64_t team = params.row_threads.div(thread), place = thread - team * params.row_threads.divisor();
  const int64_t row = params.first_heads.div(team), first_head = team - row * params.first_heads.divisor();
  const bool turns = place < params.pairs;
  const int64_t vecs[2] = {!turns           ? place + params.pairs
                           : kIsInterleaved ? 2 * place
                                            : place,
                           kIsInterleaved ? 2 * place + 1 : place + params.pairs};

  const auto starts = job.space[row];
  const auto address = [&](int operand, int v) {
    return starts.of[operand] + vecs[v] * kSize * job.space.column_strides[operand];
  };
  const auto for_each_head = [&](auto f) {
#pragma unroll
    for (int h = 0; h < kHeads; ++h)
      if (const int64_t head = first_head + h * params.first_heads.divisor();
          head < params.heads.extent.divisor())
        f(h, head * params.heads.strides[Rotary::kX], head * params.heads.strides[Rotary::kOut]);
  };

  pdl_wait();
  Elements x[kHeads][2];
  for_each_head([&](int h, int64_t from, int64_t) {
    x[h][0] = Elements::load_from(address(Rotary::kX, 0) + from);
    if (turns) x[h][1] = Elements::load_from(address(Rotary::kX, 1) + from);
  });
  if (!turns)
    return for_each_head(
        [&](int h, int64_t, int64_t to) { store(address(Rotary::kOut, 0) + to, x[h][0].bits); });

  Acc cos[2][kSize], sin[2][kSize], factors[2 * kSize];  // of each element's partner
  for (int v = 0; v < 2; ++v) {
    load_widened<Table>(address(Rotary::kCos, v), cos[v]);
    load_widened<Table>(address(Rotary::kSin, v), sin[v]);
  }
#pragma unroll
  for (int e = 0; e < 2 * kSize; ++e) {
    const int p = e ^ kPartner;
    const Acc factor = job.is_transposed ? sin[p / kSize][p % kSize] : -sin[e / kSize][e % kSize];
    factors[e] = e < p ? factor : -factor;
  }
  for_each_head([&](int h, int64_t, int64_t to) {
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      const auto turned = [&](int i) {
        const int e = v * kSize + i, p = e ^ kPartner;
        return x[h][v][i] * cos[v][i] + x[h][p / kSize][p % kSize] * factors[e];
      };
      store(address(Rotary::kOut, v) + to, Elements::of(turned).bits);
    }
  });
}

template <class T, class Table>
void launch_rotary(const Rotary& job, const Context& context) {
  const RowSpace<4>& space = job.space;
  const int64_t span = job.turned / 2 | space.columns;  // both must be whole vectors
  int size =
      min(space.vector_size(Rotary::kX, sizeof(T), span), space.vector_size(Rotary::kOut, sizeof(T), span));
  for (const int table : {Rotary::kCos, Rotary::kSin})
    if (const int fits = space.vector_size(table, sizeof(Table), span); fits * sizeof(Table) < kVecBytes)
      size = min(size, fits);
  with_vector_size<T>(size, [&](auto size) {
    const Params params(job, size);
    launch(job.is_interleaved ? rotary_kernel<T, Table, size, true> : rotary_kernel<T, Table, size, false>,
           {ceil_div(params.threads, kThreads), kThreads}, context, params);
  });
}

}  // namespace

void run(const Rotary& job, const Context& context) {
  visit_float(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    job.has_float_tables ? launch_rotary<T, Accumulator<T>>(job, context) : launch_rotary<T, T>(job, context);
  });
}

}  // namespace mmops::cuda
