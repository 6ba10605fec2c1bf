// The strided copy: picks a kernel, and hands it the tensors' addresses by value.
#include <algorithm>

#include "cuda/copy/strided_rows.cuh"
#include "cuda/copy/strided_tiles.cuh"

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
void run_between(const StridedCopy& copy, const Context& context) {
  const Sources sources(copy.sources);
  const Targets targets(copy.targets);
  if (const auto plan = plan_rows(copy)) return strided_rows::run(*plan, sources, targets, context);
  return strided_tiles::run(plan_tiles(copy), sources, targets, context);
}

template <class List>
void run_list(const StridedCopy& copy, const Context& context) {
  return copy.sources.size() > 1 ? run_between<List, One>(copy, context)
                                 : run_between<One, List>(copy, context);
}

}  // namespace

void run(const StridedCopy& copy, const Context& context) {
  const size_t tensors = std::max(copy.sources.size(), copy.targets.size());
  if (tensors == 1) return run_between<One, One>(copy, context);
  if (tensors <= kShortList) return run_list<Addresses<kShortList>>(copy, context);
  return run_list<Addresses<kTensorsPerCopy>>(copy, context);
}

}  // namespace mmops::cuda
