// A vector of elements, which moves in one access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/base/scalars.h"
#include "cuda/primitives/memory.cuh"

namespace mmops::cuda {

template <class F>
auto visit_dtype(Dtype dtype, F f) {
  return mmops::visit_dtype<__half, __nv_bfloat16>(dtype, f);
}

template <class F>
void visit_float(Dtype dtype, F f) {
  mmops::visit_float<__half, __nv_bfloat16>(dtype, f);
}

// float16, bfloat16 and float32. Only they get every vectorized kernel, which keeps the build short.
template <class T>
constexpr bool kIsModelFloat = kIsReal<T> && sizeof(T) <= 4;

// Holds raw bits and converts them on use, so that a thread does not stall right after the load.
template <class T, int kSize>
struct Vec {
  using Bits = RawVec<sizeof(T) * kSize>;
  using Acc = Accumulator<T>;

  Bits bits;

  __device__ static Vec load_from(const char* address) { return {load<Bits>(address)}; }

  // 16-bit floats are taken apart and put together in pairs. Otherwise the compiler gives each a register.
  static constexpr bool kIsPaired = kIsReal<T> && sizeof(T) == 2 && kSize > 1;
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  __device__ Acc operator[](int i) const {
    if constexpr (kIsPaired) {
      uint32_t pairs[kSize / 2];
      memcpy(pairs, &bits, sizeof(bits));
      const uint32_t pair = pairs[i / 2];
      if constexpr (std::is_same_v<T, __half>)
        return __ushort_as_half(i % 2 ? pair >> 16 : pair);
      else
        return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      T elements[kSize];
      memcpy(elements, &bits, sizeof(bits));
      return Acc(elements[i]);
    }
  }

  // Rounds `element(0)`, ..., `element(kSize - 1)` to T.
  template <class F>
  __device__ static Vec of(F element) {
    std::conditional_t<kIsPaired, Pair, T> parts[kIsPaired ? kSize / 2 : kSize];
#pragma unroll
    for (int i = 0; i < std::extent_v<decltype(parts)>; ++i) {
      if constexpr (!kIsPaired)
        parts[i] = T(element(i));
      else if constexpr (std::is_same_v<T, __half>)
        parts[i] = __floats2half2_rn(element(2 * i), element(2 * i + 1));
      else
        parts[i] = __floats2bfloat162_rn(element(2 * i), element(2 * i + 1));
    }
    Vec vec;
    memcpy(&vec.bits, parts, sizeof(vec.bits));
    return vec;
  }
};

}  // namespace mmops::cuda
