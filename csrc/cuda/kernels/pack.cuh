// Elements that move in one access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/scalars.h"
#include "cuda/kernels/access.cuh"

namespace mmops::cuda {

template <class F>
auto visit_dtype(Dtype dtype, F f) {
  return mmops::visit_dtype<__half, __nv_bfloat16>(dtype, f);
}

// The types that models run in. Only they get wide arithmetic kernels, which keeps the build short.
template <class T>
constexpr bool kIsTuned = kIsReal<T> && sizeof(T) <= 4;

// The bits stay in whole registers until they are used, so that a load has no consumer to wait for.
template <class T, int kSize>
struct Pack {
  using Bits = Word<sizeof(T) * kSize>;
  using Acc = Accumulator<T>;

  Bits bits;

  __device__ static Pack load_from(const char* address) { return {load<Bits>(address)}; }
  __device__ void store_to(char* address) const { store(address, bits); }

  __device__ Acc operator[](int i) const {
    T elements[kSize];
    memcpy(elements, &bits, sizeof(bits));
    return Acc(elements[i]);
  }

  // Rounds `element(0)`, ..., `element(kSize - 1)` to T.
  template <class F>
  __device__ static Pack of(F element) {
    T elements[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) elements[i] = T(element(i));
    Pack pack;
    memcpy(&pack.bits, elements, sizeof(pack.bits));
    return pack;
  }
};

}  // namespace mmops::cuda
