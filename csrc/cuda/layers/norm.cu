// A team of threads to a row. Aligned rows that fit in its registers are read once. The others take the plain
// kernels, which read them at least twice, an element at a time.
#include "common/layers/norm.h"
#include "cuda/layers/norm_statistics.cuh"
#include "cuda/layers/partial_sums.h"
#include "cuda/layers/policy.h"

namespace mmops::cuda {
namespace {

constexpr int kMaxThreads = layers::kNormMaxThreads;
using Backward = NormBackward;
using Space = RowSpace<4>;

// One thread's vectors of a row, which are a team apart.
template <class T, int kVecs>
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

  // Keeps the compiler from holding the floats of an earlier pass, which take twice the registers.
  __device__ void forget_floats() {
    for (auto& [bits] : vecs) asm volatile("" : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w));
  }

  __device__ const Vec<T, kSize<T>>& operator[](int v) const { return vecs[v]; }
};

// A LayerNorm's parameters have no offset, which spares it an addition for each element.
template <class T, bool kCentres>
__device__ __forceinline__ void load_parameter(const NormParameter& parameter, int vec,
                                               float (&values)[kSize<T>]) {
  if (!parameter.data) {
    for (float& value : values) value = parameter.offset;
    return;
  }
  const char* address = parameter.data + vec * kSize<T> * parameter.stride;
  parameter.is_float32 ? load_widened<float>(address, values) : load_widened<T>(address, values);
  if constexpr (!kCentres)
    for (float& value : values) value += float(parameter.offset);
}

template <class T, int kVecs, bool kCentres, bool kAdds>
__global__ void __launch_bounds__(kMaxThreads) forward_kernel(const __grid_constant__ Norm job, Teams teams) {
  const int64_t row = int64_t(blockIdx.x) * teams.per_block + teams.team();
  const int columns = row < job.space.rows ? job.space.columns : 0;
  const auto starts = job.space[min(row, job.space.rows - 1)];

  pdl_wait();
  Fragment<T, kVecs> x;
  x.load(teams, columns, starts.of[Norm::kX]);
  if constexpr (kAdds) {
    Fragment<T, kVecs> residual;
    residual.load(teams, columns, starts.of[Norm::kResidual]);
    x.for_each(teams, columns, [&](int v, int vec) {
      x.vecs[v] = x[v].of([&](int i) { return x[v][i] + residual[v][i]; });
      auto stored = x[v];
      if (kCentres && job.shift.data) {
        float shift[kSize<T>];
        load_parameter<T, kCentres>(job.shift, vec, shift);
        stored = stored.of([&](int i) { return x[v][i] + shift[i]; });
      }
      store(starts.of[Norm::kSum] + vec * kVecBytes, stored.bits);
    });
  }
  const RowStatistics<float, kCentres, false> statistics(teams, job.space.columns, job.eps, 0, [&](auto f) {
    x.for_each(teams, columns, [&](int v, int) {
#pragma unroll
      for (int i = 0; i < kSize<T>; ++i) f(x[v][i], 0);
    });
    if constexpr (kCentres) x.forget_floats();
  });
  x.for_each(teams, columns, [&](int v, int vec) {
    float weight[kSize<T>], bias[kSize<T>] = {};
    load_parameter<T, kCentres>(job.weight, vec, weight);
    if constexpr (kCentres) load_parameter<T, kCentres>(job.bias, vec, bias);
    const auto out = [&](int i) {
      const float scaled = statistics.normal(x[v][i]) * weight[i];
      return kCentres ? scaled + bias[i] : scaled;
    };
    store(starts.of[Norm::kOut] + vec * kVecBytes, x[v].of(out).bits);
  });
}

// Sets a vector's sums in `row` to `value(i, old)`.
template <class T, class F>
__device__ __forceinline__ void update_sums(float* row, int vec, F value) {
#pragma unroll
  for (int i = 0; i < kSize<T>; i += 4) {
    float4& four = *reinterpret_cast<float4*>(row + vec * kSize<T> + i);
    const float4 old = four;
    four = {value(i, old.x), value(i + 1, old.y), value(i + 2, old.z), value(i + 3, old.w)};
  }
}

// A block goes through many rows, and leaves its part of each parameter's gradient in a row of `partials`.
// It sums the weight's in registers. They have no room for the bias's, so a team sums that in shared memory.
template <class T, int kVecs, bool kCentres, bool kAdds>
__global__ void __launch_bounds__(kMaxThreads)
    backward_kernel(const __grid_constant__ Backward job, Teams teams, float* partials) {
  const Space& space = job.space;
  const int64_t step = int64_t(gridDim.x) * teams.per_block;
  constexpr bool kHasRoom = kArchitecture == 90;  // for a third operand. Elsewhere ptxas would spill.
  float weight_grad[kVecs][kSize<T>] = {};
  extern __shared__ float4 shared[];
  float *staged = reinterpret_cast<float*>(shared), *own_staged = staged + teams.team() * int(space.columns);
  if constexpr (kCentres)
    Fragment<T, kVecs>::for_each(teams, space.columns, [&](int, int vec) {
      update_sums<T>(own_staged, vec, [](int, float) { return 0.f; });
    });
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
    Fragment<T, kVecs> x, grad, sum_grad;
    x.load(teams, columns, starts.of[Backward::kX]);
    grad.load(teams, columns, starts.of[Backward::kGrad]);
    if constexpr (kAdds && kHasRoom) sum_grad.load(teams, columns, starts.of[Backward::kSumGrad]);

    const RowStatistics<float, kCentres, true> statistics(teams, space.columns, job.eps, parity, [&](auto f) {
      x.for_each(teams, columns, [&](int v, int vec) {
        float weight[kSize<T>];
        load_parameter<T, kCentres>(job.weight, vec, weight);
#pragma unroll
        for (int i = 0; i < kSize<T>; ++i) f(x[v][i], grad[v][i] * weight[i]);
      });
      if constexpr (kCentres) x.forget_floats(), grad.forget_floats();
    });
    // The next row keeps DRAM busy. Asked for any earlier, it would delay this one: 3 points of copy speed.
    if (row + step < space.rows) {
      const auto next = from_end(row + step);
      for (int byte = teams.rank() * 64; byte < columns * sizeof(T); byte += teams.size.divisor() * 64)
        for (int operand = Backward::kX; operand <= (kAdds ? Backward::kSumGrad : Backward::kGrad); ++operand)
          prefetch_to_l2(next.of[operand] + byte);
    }
    x.for_each(teams, columns, [&](int v, int vec) {
      float weight[kSize<T>];
      load_parameter<T, kCentres>(job.weight, vec, weight);
      if constexpr (kAdds && !kHasRoom)
        sum_grad.vecs[v] = x[v].load_from(starts.of[Backward::kSumGrad] + vec * kVecBytes);
      const auto x_grad = [&](int i) {
        const float normal = statistics.normal(x[v][i]),
                    own = statistics.x_grad(normal, grad[v][i] * weight[i]);
        weight_grad[v][i] += grad[v][i] * normal;
        return kAdds ? own + sum_grad[v][i] : own;
      };
      store(starts.of[Backward::kXGrad] + vec * kVecBytes, x[v].of(x_grad).bits);
      if constexpr (kCentres)
        update_sums<T>(own_staged, vec, [&](int i, float sum) { return sum + grad[v][i]; });
    });
  }
  if (!partials) return;

  float* partial = partials + int64_t(blockIdx.x) * (1 + kCentres) * space.columns;
  if constexpr (kCentres) {
    teams.add_rows(space.columns, staged, partial + space.columns);
    __syncthreads();
  }
  // A lone team writes its sums out. Several first add theirs up.
  Fragment<T, kVecs>::for_each(teams, space.columns, [&](int v, int vec) {
    update_sums<T>(teams.per_block == 1 ? partial : own_staged, vec,
                   [&](int i, float) { return weight_grad[v][i]; });
  });
  if (teams.per_block > 1) teams.add_rows(space.columns, staged, partial);
}

// A team's row of each operand, an element at a time. A row past the last has no columns.
template <class T>
struct PlainRow {
  const Space& space;
  const Teams& teams;
  Space::Starts starts;
  int64_t columns;

  __device__ PlainRow(const Space& space, const Teams& teams, int64_t row)
      : space(space),
        teams(teams),
        starts(space[min(row, space.rows - 1)]),
        columns(row < space.rows ? space.columns : 0) {}

  template <class F>
  __device__ void for_each(F f) const {
    for (int64_t c = teams.rank(); c < columns; c += teams.size.divisor()) f(c);
  }
  __device__ bool has(int operand) const { return space.first.of[operand]; }
  __device__ Accumulator<T> get(int operand, int64_t c) const { return load<T>(address(operand, c)); }
  __device__ void set(int operand, int64_t c, Accumulator<T> value) const {
    store(address(operand, c), T(value));
  }
  __device__ char* address(int operand, int64_t c) const {
    return starts.of[operand] + c * space.column_strides[operand];
  }
};

template <class T, bool kCentres>
__global__ void __launch_bounds__(kMaxThreads, kNoSpills)
    plain_forward_kernel(const __grid_constant__ Norm job, const __grid_constant__ Teams teams) {
  const PlainRow<T> row(job.space, teams, int64_t(blockIdx.x) * teams.per_block + teams.team());
  const bool adds = row.has(Norm::kResidual);
  const auto x = [&](int64_t c) { return adds ? row.get(Norm::kSum, c) : row.get(Norm::kX, c); };

  pdl_wait();
  if (adds)
    row.for_each(
        [&](int64_t c) { row.set(Norm::kSum, c, row.get(Norm::kX, c) + row.get(Norm::kResidual, c)); });
  const RowStatistics<Accumulator<T>, kCentres, false> statistics(
      teams, job.space.columns, job.eps, 0, [&](auto f) { row.for_each([&](int64_t c) { f(x(c), 0); }); });
  row.for_each([&](int64_t c) {
    const auto scaled = statistics.normal(x(c)) * job.weight.get<T>(c);
    row.set(Norm::kOut, c, kCentres ? scaled + job.bias.get<T>(c) : scaled);
    if (kCentres && job.shift.data) row.set(Norm::kSum, c, x(c) + job.shift.get<T>(c));
  });
}

// Here each team has a row of `partials`.
template <class T, bool kCentres>
__global__ void __launch_bounds__(kMaxThreads, kNoSpills)
    plain_backward_kernel(const __grid_constant__ Backward job, const __grid_constant__ Teams teams,
                          Accumulator<T>* partials) {
  using Acc = Accumulator<T>;
  const Space& space = job.space;
  const int64_t start = int64_t(blockIdx.x) * teams.per_block, step = int64_t(gridDim.x) * teams.per_block;
  Acc* partial = partials + (start + teams.team()) * (1 + kCentres) * space.columns;

  pdl_wait();
  int parity = 0;
  for (int64_t first = start; first < space.rows; first += step, parity ^= 1) {
    const PlainRow<T> row(space, teams, first + teams.team());
    const auto accumulate = [&](int parameter, int64_t c, Acc term) {
      Acc& sum = partial[parameter * space.columns + c];
      sum = first == start ? term : sum + term;
    };
    const RowStatistics<Acc, kCentres, true> statistics(teams, space.columns, job.eps, parity, [&](auto f) {
      row.for_each([&](int64_t c) {
        f(row.get(Backward::kX, c), row.get(Backward::kGrad, c) * job.weight.get<T>(c));
      });
    });
    row.for_each([&](int64_t c) {
      const Acc grad = row.get(Backward::kGrad, c), normal = statistics.normal(row.get(Backward::kX, c));
      const Acc own = statistics.x_grad(normal, grad * job.weight.get<T>(c));
      if (partials) accumulate(Backward::kWeight, c, grad * normal);
      if (partials && kCentres) accumulate(Backward::kBias, c, grad);
      row.set(Backward::kXGrad, c, row.has(Backward::kSumGrad) ? own + row.get(Backward::kSumGrad, c) : own);
    });
  }
}

template <class T, class Job>
bool fits_registers(const Job& job, int vecs) {
  return job.space.vector_size(sizeof(T)) == kSize<T> && is_aligned<T>(job.weight) &&
         job.space.columns <= kMaxThreads * vecs * kSize<T>;
}

Teams teams_for(int64_t columns, int columns_per_thread, int block_threads) {
  return {int(min<int64_t>(ceil_div(columns, columns_per_thread), kMaxThreads)), block_threads};
}

template <class T, bool kCentres, bool kAdds, int kVecs>
void run_as(const Norm& job, const Context& context) {
  const auto run_kernel = [&](auto kernel, int columns_per_thread) {
    const Teams teams = teams_for(job.space.columns, columns_per_thread, layers::kNormThreads);
    launch(kernel, {ceil_div(job.space.rows, teams.per_block), teams.block_threads()}, context, job, teams);
  };
  if constexpr (kIsModelFloat<T>)
    if (fits_registers<T>(job, kVecs) && is_aligned<T>(job.bias) && is_aligned<T>(job.shift))
      return run_kernel(forward_kernel<T, kVecs, kCentres, kAdds>, kVecs * kSize<T>);
  run_kernel(plain_forward_kernel<T, kCentres>, layers::kNormVecs);
}

template <class T, bool kCentres, bool kAdds, int kVecs>
void run_as(const Backward& job, const Context& context) {
  using Acc = Accumulator<T>;
  const int64_t rows = job.space.rows, columns = job.space.columns, width = job.summed() * columns;
  const bool in_registers = kIsModelFloat<T> && fits_registers<T>(job, kVecs) &&
                            (!kCentres || columns <= layers::kNormMaxStagedColumns);
  const Teams teams =
      teams_for(columns, in_registers ? kVecs * kSize<T> : layers::kNormVecs, layers::kNormBackwardThreads);
  const int threads = teams.block_threads();
  LaunchShape grid{layers::norm_backward_blocks(context.device, threads, ceil_div(rows, teams.per_block)),
                   threads};
  const int64_t partial_rows = in_registers ? grid.blocks : min(grid.blocks * teams.per_block, rows);
  const auto scratch = context.scratch(partial_rows * width * sizeof(Acc));
  Acc* partials = static_cast<Acc*>(scratch.get());

  if (!in_registers) {
    launch(plain_backward_kernel<T, kCentres>, grid, context, job, teams, partials);
  } else if constexpr (kIsModelFloat<T>) {
    grid.shared_bytes = teams.per_block > 1 || kCentres ? teams.per_block * columns * sizeof(float) : 0;
    launch(backward_kernel<T, kVecs, kCentres, kAdds>, grid, context, job, teams, partials);
  }
  const auto [weight_grad, bias_grad] = job.parameter_grads;
  add_up({job.dtype, partials, partial_rows, job.summed(), columns, {weight_grad, bias_grad}}, context);
}

// Of the policy's two numbers of vectors, it takes the one that leaves fewer of a team's idle.
template <class T, bool kCentres, bool kAdds, class Job>
void run_fullest(const Job& job, const Context& context) {
  constexpr layers::NormVecs kChoice = layers::norm_vecs(std::is_same_v<Job, Backward>, kCentres, kAdds);
  const auto held = [&](int vecs) {
    return vecs * teams_for(job.space.columns, vecs * kSize<T>, 1).size.divisor();
  };
  if (job.space.columns <= held(kChoice.fewer) * kSize<T> && held(kChoice.fewer) <= held(kChoice.more))
    run_as<T, kCentres, kAdds, kChoice.fewer>(job, context);
  else
    run_as<T, kCentres, kAdds, kChoice.more>(job, context);
}

template <class Job>
void run_job(const Job& job, const Context& context) {
  visit_float(job.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    if (job.centres)
      job.adds() ? run_fullest<T, true, true>(job, context) : run_fullest<T, true, false>(job, context);
    else
      job.adds() ? run_fullest<T, false, true>(job, context) : run_fullest<T, false, false>(job, context);
  });
}

}  // namespace

void run(const Norm& job, const Context& context) { run_job(job, context); }
void run(const NormBackward& job, const Context& context) { run_job(job, context); }

}  // namespace mmops::cuda
