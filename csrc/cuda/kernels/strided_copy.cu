// The strided copy: picks a kernel, and hands it the tensors' addresses by value.
#include <algorithm>

#include "cuda/kernels/engines.h"
#include "cuda/kernels/strided_rows.cuh"
#include "cuda/kernels/strided_tiles.cuh"

namespace mmops::cuda {
namespace {

// A launch costs the host about a microsecond more with room for every address than with room for this many.
constexpr int kShortList = 64;

// The tensors on one side of a copy. An index wraps around, since a tile may look past the end of the list.
template <int kCapacity>
struct Addresses {
  char* addresses[kCapacity];

  explicit Addresses(const std::vector<char*>& list) : addresses{} {
    std::copy(list.begin(), list.end(), addresses);
  }

  __device__ char* operator[](uint32_t tensor) const { return addresses[tensor % kCapacity]; }
};
using One = Addresses<1>;

template <class Sources, class Targets>
cudaError_t run(const StridedCopy& copy, cudaStream_t stream) {
  const Sources sources(copy.sources);
  const Targets targets(copy.targets);
  if (const auto plan = plan_rows(copy)) return strided_rows::run(*plan, sources, targets, stream);
  return strided_tiles::run(plan_tiles(copy), sources, targets, stream);
}

template <class List>
cudaError_t run_list(const StridedCopy& copy, cudaStream_t stream) {
  return copy.sources.size() > 1 ? run<List, One>(copy, stream) : run<One, List>(copy, stream);
}

}  // namespace

cudaError_t copy_strided(const StridedCopy& copy, cudaStream_t stream) {
  const size_t tensors = std::max(copy.sources.size(), copy.targets.size());
  if (tensors == 1) return run<One, One>(copy, stream);
  if (tensors <= kShortList) return run_list<Addresses<kShortList>>(copy, stream);
  return run_list<Addresses<kTensorsPerCopy>>(copy, stream);
}

}  // namespace mmops::cuda
