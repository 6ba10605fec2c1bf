// A team of threads to a row. Aligned rows that fit in its registers are read once. The others take the plain
// kernels, which read them twice, an element at a time.
#include "common/layers/rms_norm.h"
#include "cuda/layers/arithmetic.cuh"
#include "cuda/layers/policy.h"
#include "cuda/layers/teams.cuh"

namespace mmops::cuda {
namespace {

constexpr int kThreads = layers::kNormThreads, kMaxThreads = layers::kNormMaxThreads,
              kVecs = layers::kNormVecs;
using Backward = RmsNormBackward;

template <class T>
constexpr int kSize = kVecBytes / sizeof(T);

template <class Real>
__device__ Real inverse_rms(Real squares, int64_t columns, double eps) {
  return rsqrt(squares / Real(columns) + Real(eps));
}

// One thread's vectors of a row, which are a team apart.
template <class T>
struct Fragment {
  Vec<T, kSize<T>> vecs[kVecs] = {};

  // Calls `f(v, vec)` for each one that the row has.
  template <class F>
  __device__ static void for_each(const Teams& teams, int columns, F f) {
#pragma unroll
    for (int v = 0; v < kVecs; ++v)
      if (const int vec = v * teams.size.divisor() + teams.rank(); vec * kSize<T> < columns) f(v, vec);
  }

  __device__ void load(const Teams& teams, int columns, const char* row) {
    for_each(teams, columns,
             [&](int v, int vec) { vecs[v] = Vec<T, kSize<T>>::load_from(row + vec * kVecBytes); });
  }
};

template <class T>
__device__ __forceinline__ void load_factors(const NormFactors& factors, int vec, float (&values)[kSize<T>]) {
  if (!factors.weight) {
    for (float& value : values) value = 1;
    return;
  }
  const char* address = factors.weight + vec * kSize<T> * factors.stride;
  factors.is_float32 ? load_widened<float>(address, values) : load_widened<T>(address, values);
  for (float& value : values) value += float(factors.offset);
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    forward_kernel(const __grid_constant__ RmsNorm job, Teams teams) {
  const int64_t row = int64_t(blockIdx.x) * teams.per_block + teams.team();
  const int columns = row < job.space.rows ? job.space.columns : 0;
  const auto starts = job.space[min(row, job.space.rows - 1)];

  pdl_wait();
  Fragment<T> x;
  x.load(teams, columns, starts.of[RmsNorm::kX]);
  float squares[1] = {};
#pragma unroll
  for (const auto& vec : x.vecs)
    for (int i = 0; i < kSize<T>; ++i) squares[0] += vec[i] * vec[i];
  teams.sum(squares);
  const float r = inverse_rms(squares[0], job.space.columns, job.eps);
  x.for_each(teams, columns, [&](int v, int vec) {
    float factors[kSize<T>];
    load_factors<T>(job.factors, vec, factors);
    store(starts.of[RmsNorm::kOut] + vec * kVecBytes,
          x.vecs[v].of([&](int i) { return x.vecs[v][i] * r * factors[i]; }).bits);
  });
}

// A block goes through many rows, and leaves its part of the weight's gradient in a row of `partials`.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    backward_kernel(const __grid_constant__ Backward job, Teams teams, float* partials) {
  const RowSpace<3>& space = job.space;
  const int64_t step = int64_t(gridDim.x) * teams.per_block;
  float weight_grad[kVecs][kSize<T>] = {};
  // The last rows come first: the kernel before this one has likely left them in L2.
  const auto from_end = [&](int64_t row) { return space[max<int64_t>(space.rows - 1 - row, 0)]; };

  pdl_wait();
  int parity = 0;
  MMOPS_KEEP_LOOP
  for (int64_t first = int64_t(blockIdx.x) * teams.per_block; first < space.rows;
       first += step, parity ^= 1) {
    const int64_t row = first + teams.team();
    const int columns = row < space.rows ? space.columns : 0;
    const auto starts = from_end(row);
    Fragment<T> x, grad;
    x.load(teams, columns, starts.of[Backward::kX]);
    grad.load(teams, columns, starts.of[Backward::kGrad]);
    // The next row keeps DRAM busy while this one is summed.
    if (row + step < space.rows) {
      const auto next = from_end(row + step);
      for (int byte = teams.rank() * 64; byte < columns * sizeof(T); byte += teams.size.divisor() * 64)
        for (const int operand : {Backward::kX, Backward::kGrad}) prefetch_to_l2(next.of[operand] + byte);
    }

    float sums[2] = {};  // of x^2, and of x * grad * factor
    x.for_each(teams, columns, [&](int v, int vec) {
      float factors[kSize<T>];
      load_factors<T>(job.factors, vec, factors);
#pragma unroll
      for (int i = 0; i < kSize<T>; ++i) {
        sums[0] += x.vecs[v][i] * x.vecs[v][i];
        sums[1] += x.vecs[v][i] * grad.vecs[v][i] * factors[i];
      }
    });
    teams.sum(sums, parity);
    const float r = inverse_rms(sums[0], space.columns, job.eps), projection = sums[1] * r / space.columns;
    x.for_each(teams, columns, [&](int v, int vec) {
      float factors[kSize<T>];
      load_factors<T>(job.factors, vec, factors);
      const auto x_grad = [&](int i) {
        const float normal = x.vecs[v][i] * r;
        weight_grad[v][i] += grad.vecs[v][i] * normal;
        return r * (grad.vecs[v][i] * factors[i] - normal * projection);
      };
      store(starts.of[Backward::kXGrad] + vec * kVecBytes, x.vecs[v].of(x_grad).bits);
    });
  }
  if (!partials) return;

  // A lone team writes its sums out. Several first add theirs up in shared memory.
  extern __shared__ float4 shared[];
  const int columns = space.columns;
  float *partial = partials + int64_t(blockIdx.x) * columns, *staged = reinterpret_cast<float*>(shared);
  float* own = teams.per_block == 1 ? partial : staged + teams.team() * columns;
  Fragment<T>::for_each(teams, columns, [&](int v, int vec) {
#pragma unroll
    for (int i = 0; i < kSize<T>; i += 4) {
      const float* sums = weight_grad[v] + i;
      *reinterpret_cast<float4*>(own + vec * kSize<T> + i) = {sums[0], sums[1], sums[2], sums[3]};
    }
  });
  if (teams.per_block == 1) return;
  __syncthreads();
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    float sum = 0;
    for (int team = 0; team < teams.per_block; ++team) sum += staged[team * columns + column];
    partial[column] = sum;
  }
}

template <class T, int kCount>
__device__ Accumulator<T> element(const RowSpace<kCount>& space, const typename RowSpace<kCount>::Starts& row,
                                  int operand, int64_t column) {
  return Accumulator<T>(load<T>(row.of[operand] + column * space.column_strides[operand]));
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    plain_forward_kernel(const __grid_constant__ RmsNorm job, Teams teams) {
  using Acc = Accumulator<T>;
  const RowSpace<2>& space = job.space;
  const int64_t row = int64_t(blockIdx.x) * teams.per_block + teams.team(),
                columns = row < space.rows ? space.columns : 0;
  const auto starts = space[min(row, space.rows - 1)];

  pdl_wait();
  Acc squares[1] = {};
  for (int64_t c = teams.rank(); c < columns; c += teams.size.divisor()) {
    const Acc x = element<T>(space, starts, RmsNorm::kX, c);
    squares[0] += x * x;
  }
  teams.sum(squares);
  const Acc r = inverse_rms(squares[0], space.columns, job.eps);
  for (int64_t c = teams.rank(); c < columns; c += teams.size.divisor())
    store(starts.of[RmsNorm::kOut] + c * sizeof(T),
          T(element<T>(space, starts, RmsNorm::kX, c) * r * job.factors.get<T>(c)));
}

// Here each team has a row of `partials`.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    plain_backward_kernel(const __grid_constant__ Backward job, Teams teams, Accumulator<T>* partials) {
  using Acc = Accumulator<T>;
  const RowSpace<3>& space = job.space;
  const int64_t start = int64_t(blockIdx.x) * teams.per_block, step = int64_t(gridDim.x) * teams.per_block;
  Acc* partial = partials + (start + teams.team()) * space.columns;

  pdl_wait();
  int parity = 0;
  for (int64_t first = start; first < space.rows; first += step, parity ^= 1) {
    const int64_t row = first + teams.team(), columns = row < space.rows ? space.columns : 0;
    const auto starts = space[min(row, space.rows - 1)];
    const auto for_each_column = [&](auto f) {
      for (int64_t c = teams.rank(); c < columns; c += teams.size.divisor())
        f(c, element<T>(space, starts, Backward::kX, c), element<T>(space, starts, Backward::kGrad, c),
          job.factors.get<T>(c));
    };
    Acc sums[2] = {};
    for_each_column(
        [&](int64_t, Acc x, Acc grad, Acc factor) { sums[0] += x * x, sums[1] += x * grad * factor; });
    teams.sum(sums, parity);
    const Acc r = inverse_rms(sums[0], space.columns, job.eps), projection = sums[1] * r / space.columns;
    for_each_column([&](int64_t c, Acc x, Acc grad, Acc factor) {
      if (partials) partial[c] = (first == start ? 0 : partial[c]) + grad * (x * r);
      store(starts.of[Backward::kXGrad] + c * sizeof(T), T(r * (grad * factor - x * r * projection)));
    });
  }
}

// Adds up the rows of `partials`. A block takes a sector of columns, and shares out the rows.
constexpr int kSumColumns = 8, kSumThreads = 256;

template <class T>
__global__ void __launch_bounds__(kSumThreads)
    weight_grad_kernel(const Accumulator<T>* partials, int64_t rows, int64_t columns, NormFactors factors,
                       char* out) {
  using Acc = Accumulator<T>;
  __shared__ Acc sums[kSumThreads];
  const int64_t column = int64_t(blockIdx.x) * kSumColumns + threadIdx.x % kSumColumns;
  pdl_wait();
  Acc sum = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.x / kSumColumns; row < rows; row += kSumThreads / kSumColumns)
    if (column < columns) sum += partials[row * columns + column];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kSumColumns || column >= columns) return;
  for (int other = threadIdx.x + kSumColumns; other < kSumThreads; other += kSumColumns) sum += sums[other];
  factors.store_gradient<T>(out, column, sum);
}

template <class T, class Job>
bool fits_registers(const Job& job) {
  const NormFactors& factors = job.factors;
  const bool weight_is_aligned = reinterpret_cast<uintptr_t>(factors.weight) % kVecBytes == 0 &&
                                 factors.stride == (factors.is_float32 ? sizeof(float) : sizeof(T));
  return kIsModelFloat<T> && job.space.vector_size(sizeof(T)) == kSize<T> &&
         (!factors.weight || weight_is_aligned) && job.space.columns <= kMaxThreads * kVecs * kSize<T>;
}

template <class T>
Teams teams_for(int64_t columns, bool in_registers, int block_threads) {
  return {int(min<int64_t>(ceil_div(columns, kVecs * (in_registers ? kSize<T> : 1)), kMaxThreads)),
          block_threads};
}

}  // namespace

void run(const RmsNorm& job, const Context& context) {
  visit_float(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const bool in_registers = fits_registers<T>(job);
    const Teams teams = teams_for<T>(job.space.columns, in_registers, kThreads);
    const LaunchShape grid{ceil_div(job.space.rows, teams.per_block), teams.block_threads()};
    if constexpr (kIsModelFloat<T>)
      if (in_registers) return launch(forward_kernel<T>, grid, context, job, teams);
    launch(plain_forward_kernel<T>, grid, context, job, teams);
  });
}

void run(const RmsNormBackward& job, const Context& context) {
  visit_float(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using Acc = Accumulator<T>;
    const int64_t rows = job.space.rows, columns = job.space.columns;
    const bool in_registers = fits_registers<T>(job);
    const Teams teams = teams_for<T>(columns, in_registers, layers::kNormBackwardThreads);
    // As few turns as the resident threads allow, and as few blocks as those turns need.
    const int64_t tiles = ceil_div(rows, teams.per_block);
    const int64_t resident = layers::norm_backward_blocks(context.device, teams.block_threads());
    LaunchShape grid{ceil_div(tiles, ceil_div(tiles, resident)), teams.block_threads()};
    const int64_t partial_rows = in_registers ? grid.blocks : min(grid.blocks * teams.per_block, rows);
    const auto scratch = context.scratch(job.weight_grad ? partial_rows * columns * sizeof(Acc) : 0);
    Acc* partials = static_cast<Acc*>(scratch.get());

    if (!in_registers) {
      launch(plain_backward_kernel<T>, grid, context, job, teams, partials);
    } else if constexpr (kIsModelFloat<T>) {
      grid.shared_bytes = teams.per_block == 1 ? 0 : teams.per_block * columns * sizeof(float);
      launch(backward_kernel<T>, grid, context, job, teams, partials);
    }
    if (job.weight_grad)
      launch(weight_grad_kernel<T>, {ceil_div(columns, kSumColumns), kSumThreads}, context, partials,
             partial_rows, columns, job.factors, job.weight_grad);
  });
}

}  // namespace mmops::cuda
