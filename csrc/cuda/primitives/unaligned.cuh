// Vectors at any address.
//
// Note [Straddling loads]
// Kernels write aligned vectors of their target. Each is shifted together from the two aligned vectors of the
// source that it straddles, the second of which is the next thread's first, and so comes from L1. At the ends
// of a row those vectors overhang it, and the overhang is thrown away: loading less would take a branch and a
// dozen narrow loads in most warps. Only a vector that would overhang its tensor's *storage* is read byte by
// byte.
#pragma once

#include "common/base/operands.h"
#include "cuda/primitives/memory.cuh"

namespace mmops::cuda {

// How far `address` is past a 16-byte boundary.
__device__ __forceinline__ int misalignment(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVecBytes;
}

// The aligned vectors that lie wholly within `bounds`.
__device__ __forceinline__ Bounds whole_vecs(Bounds bounds) {
  return {bounds.begin + -reinterpret_cast<uintptr_t>(bounds.begin) % kVecBytes,
          bounds.end - misalignment(bounds.end)};
}

// Bytes [begin, end) of a vector.
struct Part {
  int begin, end;

  // What a vector holds of a range that starts before its end and ends after its start.
  template <class Integer>
  __device__ static Part between(Integer begin, Integer end) {
    return {int(max<Integer>(begin, 0)), int(min<Integer>(end, kVecBytes))};
  }
};

// Loads `part` of a vector and zeroes the rest, touching no other byte. It is slow, but little code.
__device__ __forceinline__ uint4 load_bytewise(const char* address, Part part) {
  uint4 vec{};
  MMOPS_KEEP_LOOP
  for (int first = 0; first < kVecBytes; first += 4) {
    vec = {vec.y, vec.z, vec.w, 0};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (part.begin <= first + i && first + i < part.end)
        vec.w |= uint32_t(load<uint8_t>(address + first + i)) << 8 * i;
  }
  return vec;
}

// The two aligned vectors that an unaligned one lies across.
struct Straddle {
  uint4 low, high;

  // The vectors that hold `part` of the one at `address`. If one holds it all, that is both.
  __device__ static Straddle around(const char* address, Part part) {
    // Left to itself, the compiler splits these loads, and moves them down to their first use.
    const auto vec_with = [&](int byte) {
      uint4 vec;
      asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(vec.x), "=r"(vec.y), "=r"(vec.z), "=r"(vec.w)
                   : "l"(reinterpret_cast<uintptr_t>(address + byte) & -uintptr_t(kVecBytes))
                   : "memory");
      return vec;
    };
    return {vec_with(part.begin), vec_with(part.end - 1)};
  }

  // Bytes [shift, shift + 16) of the 32, for a shift that is a multiple of kElementBytes.
  template <int kElementBytes>
  __device__ uint4 from(int shift) const {
    uint32_t w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) w[i] = shift & 8 ? w[i + 2] : w[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) w[i] = shift & 4 ? w[i + 1] : w[i];
    if constexpr (kElementBytes >= 4) return {w[0], w[1], w[2], w[3]};
    const int bits = shift * 8;  // taken modulo 32
    return {__funnelshift_r(w[0], w[1], bits), __funnelshift_r(w[1], w[2], bits),
            __funnelshift_r(w[2], w[3], bits), __funnelshift_r(w[3], w[4], bits)};
  }
};

// Part of a vector to read, in two steps, so that several can be in flight. The rest of it is unspecified.
struct Unaligned {
  const char* address;
  Part part;
  bool can_load_whole;  // whether the aligned vectors around `part` lie inside the tensor

  __device__ static Unaligned within(Bounds tensor, const char* address, Part part) {
    const Bounds vecs = whole_vecs(tensor);
    return {address, part, address >= vecs.begin - part.begin && address <= vecs.end - part.end};
  }

  __device__ Straddle start() const { return can_load_whole ? Straddle::around(address, part) : Straddle{}; }

  template <int kElementBytes = 1>
  __device__ uint4 finish(const Straddle& vecs) const {
    return can_load_whole ? vecs.from<kElementBytes>(misalignment(address)) : load_bytewise(address, part);
  }
};

// Writes a part that touches an end of the aligned vector at `address`. Each store is the widest aligned one,
// so an element is never written in two steps, which would tear it when two rows race for one place.
template <int kElementBytes = 1>
__device__ __forceinline__ void store_part(char* address, uint4 vec, Part part) {
  const int bytes = part.end - part.begin;
  if (bytes == kVecBytes) return store(address, vec);
  // A piece for each set bit of the length, the longest at that end.
  const int mirror = part.begin > 0 ? kVecBytes - 1 : 0;
  const auto at = [&](int size) { return ((bytes & -2 * size) ^ mirror) & -size; };
  const auto half = [&](int byte) { return byte & 8 ? uint2{vec.z, vec.w} : uint2{vec.x, vec.y}; };
  const auto quarter = [&](int byte) { return byte & 4 ? half(byte).y : half(byte).x; };
  if (bytes & 8) store(address + at(8), half(at(8)));
  if (kElementBytes <= 4 && bytes & 4) store(address + at(4), quarter(at(4)));
  if (kElementBytes <= 2 && bytes & 2) store(address + at(2), uint16_t(quarter(at(2)) >> at(2) % 4 * 8));
  if (kElementBytes <= 1 && bytes & 1) store(address + at(1), uint8_t(quarter(at(1)) >> at(1) % 4 * 8));
}

}  // namespace mmops::cuda
