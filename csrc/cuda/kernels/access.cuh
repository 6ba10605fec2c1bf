// Wide accesses to global memory, at any alignment.
#pragma once

#include <cuda_runtime.h>

#include "common/math.h"

namespace mmops::cuda {

// kBytes bytes that move in one access.
template <int kBytes>
struct WordOf;
// clang-format off
template <> struct WordOf<1> { using type = uint8_t; };
template <> struct WordOf<2> { using type = uint16_t; };
template <> struct WordOf<4> { using type = uint32_t; };
template <> struct WordOf<8> { using type = uint2; };
template <> struct WordOf<16> { using type = uint4; };
// clang-format on
template <int kBytes>
using Word = typename WordOf<kBytes>::type;

template <class T>
__device__ __forceinline__ T load(const char* address) {
  __builtin_assume(__isGlobal(address));
  return *reinterpret_cast<const T*>(address);
}

template <class T>
__device__ __forceinline__ void store(char* address, const T& value) {
  __builtin_assume(__isGlobal(address));
  *reinterpret_cast<T*>(address) = value;
}

__device__ __forceinline__ void prefetch_to_l2(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// How far `address` is past a 16-byte boundary.
__device__ __forceinline__ int misalignment(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kWordBytes;
}

// Bytes [shift, shift + 16) of the 32 that `low` and `high` hold.
__device__ __forceinline__ uint4 shift_bytes(uint4 low, uint4 high, int shift) {
  uint32_t w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = shift & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = shift & 4 ? w[i + 1] : w[i];
  const int bits = shift % 4 * 8;
  return {__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits),
          __funnelshift_r(w[2], w[3], bits), __funnelshift_r(w[3], w[4], bits)};
}

// Bytes [begin, end) of the aligned word at `address`, and zeros for the rest, which is not touched.
// The range may reach past the word on either side.
__device__ __forceinline__ uint4 load_part(const char* address, int begin, int end) {
  if (begin <= 0 && end >= kWordBytes) return load<uint4>(address);
  uint32_t w[4] = {};
#pragma unroll
  for (int i = 0; i < kWordBytes; ++i)
    if (begin <= i && i < end) w[i / 4] |= uint32_t(load<uint8_t>(address + i)) << i % 4 * 8;
  return {w[0], w[1], w[2], w[3]};
}

template <int kAt, int kBytes>
__device__ __forceinline__ void store_aligned_parts(char* address, uint4 word, int begin, int end) {
  if (begin <= kAt && kAt + kBytes <= end) {
    Word<kBytes> parts[kWordBytes / kBytes];
    memcpy(parts, &word, kWordBytes);
    store(address + kAt, parts[kAt / kBytes]);
  } else if constexpr (kBytes > 1) {
    if (end <= kAt || kAt + kBytes <= begin) return;
    store_aligned_parts<kAt, kBytes / 2>(address, word, begin, end);
    store_aligned_parts<kAt + kBytes / 2, kBytes / 2>(address, word, begin, end);
  }
}

// Writes bytes [begin, end) of the aligned word at `address`. Each store is the widest aligned one, so an
// element is never written in two steps, which would tear it when two rows race for one place.
__device__ __forceinline__ void store_part(char* address, uint4 word, int begin, int end) {
  store_aligned_parts<0, kWordBytes>(address, word, begin, end);
}

}  // namespace mmops::cuda
