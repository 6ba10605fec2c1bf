// Aligned accesses to global memory.
#pragma once

#include <cuda_runtime.h>

#include "common/base/math.h"

namespace mmops::cuda {

constexpr int kLineBytes = 128;

// kBytes bytes that move in one access.
template <int kBytes>
struct RawVecOf;
// clang-format off
template <> struct RawVecOf<1> { using type = uint8_t; };
template <> struct RawVecOf<2> { using type = uint16_t; };
template <> struct RawVecOf<4> { using type = uint32_t; };
template <> struct RawVecOf<8> { using type = uint2; };
template <> struct RawVecOf<16> { using type = uint4; };
// clang-format on
template <int kBytes>
using RawVec = typename RawVecOf<kBytes>::type;

// A streaming access is for data that is touched once, which is then the first to leave the caches.
template <class T, bool kStreams = false>
__device__ __forceinline__ T load(const void* address) {
  __builtin_assume(__isGlobal(address));
  if constexpr (kStreams)
    return __ldcs(static_cast<const T*>(address));
  else
    return *static_cast<const T*>(address);
}

template <bool kStreams = false, class T>
__device__ __forceinline__ void store(void* address, const T& value) {
  __builtin_assume(__isGlobal(address));
  if constexpr (kStreams)
    __stcs(static_cast<T*>(address), value);
  else
    *static_cast<T*>(address) = value;
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

__device__ __forceinline__ void prefetch_to_l2(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

}  // namespace mmops::cuda
