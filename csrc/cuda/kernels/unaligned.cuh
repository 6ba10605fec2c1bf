// Words at any address.
//
// Note [Straddling loads]
// Kernels write aligned words of their target. Each is shifted together from the two aligned words of the
// source that it straddles, the second of which is the next thread's first, and so comes from L1. At the ends
// of a row those words overhang it, and the overhang is thrown away: loading less would take a branch and a
// dozen narrow loads in most warps. Only a word that would overhang its *tensor* is read byte by byte.
#pragma once

#include "common/operands.h"
#include "cuda/kernels/access.cuh"

namespace mmops::cuda {

// How far `address` is past a 16-byte boundary.
__device__ __forceinline__ int misalignment(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kWordBytes;
}

// The aligned words that lie wholly within `bounds`.
__device__ __forceinline__ Bounds whole_words(Bounds bounds) {
  return {bounds.begin + -reinterpret_cast<uintptr_t>(bounds.begin) % kWordBytes,
          bounds.end - misalignment(bounds.end)};
}

// Bytes [begin, end) of a word.
struct Part {
  int begin, end;

  // What a word holds of a range that starts before its end and ends after its start.
  template <class Integer>
  __device__ static Part between(Integer begin, Integer end) {
    return {int(greater<Integer>(begin, 0)), int(lesser<Integer>(end, kWordBytes))};
  }
};

// Touches nothing outside `part`, which reads as zero. It is slow, and small.
__device__ __forceinline__ uint4 load_bytewise(const char* address, Part part) {
  uint4 word{};
  MMOPS_KEEP_LOOP
  for (int first = 0; first < kWordBytes; first += 4) {
    word = {word.y, word.z, word.w, 0};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (part.begin <= first + i && first + i < part.end)
        word.w |= uint32_t(load<uint8_t>(address + first + i)) << 8 * i;
  }
  return word;
}

struct Straddle {
  uint4 low, high;

  // The words that hold `part` of the one at `address`. If one holds it all, that is both.
  __device__ static Straddle around(const char* address, Part part) {
    // Left to itself, the compiler splits these loads, and moves them down to their first use.
    const auto word_with = [&](int byte) {
      uint4 word;
      asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
                   : "l"(reinterpret_cast<uintptr_t>(address + byte) & -uintptr_t(kWordBytes))
                   : "memory");
      return word;
    };
    return {word_with(part.begin), word_with(part.end - 1)};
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

// Part of a word to read, in two steps, so that several can be in flight. The rest of it is unspecified.
struct Unaligned {
  const char* address;
  Part part;
  bool may_overhang;

  __device__ static Unaligned within(Bounds tensor, const char* address, Part part) {
    const Bounds words = whole_words(tensor);
    return {address, part, address >= words.begin - part.begin && address <= words.end - part.end};
  }

  __device__ Straddle start() const { return may_overhang ? Straddle::around(address, part) : Straddle{}; }

  template <int kElementBytes = 1>
  __device__ uint4 finish(const Straddle& words) const {
    return may_overhang ? words.from<kElementBytes>(misalignment(address)) : load_bytewise(address, part);
  }
};

// Writes a part that touches an end of the aligned word at `address`. Each store is the widest aligned one,
// so an element is never written in two steps, which would tear it when two rows race for one place.
template <int kElementBytes = 1>
__device__ __forceinline__ void store_part(char* address, uint4 word, Part part) {
  const int bytes = part.end - part.begin;
  if (bytes == kWordBytes) return store(address, word);
  // A piece for each set bit of the length, the longest at that end.
  const int mirror = part.begin > 0 ? kWordBytes - 1 : 0;
  const auto at = [&](int size) { return ((bytes & -2 * size) ^ mirror) & -size; };
  const auto half = [&](int byte) { return byte & 8 ? uint2{word.z, word.w} : uint2{word.x, word.y}; };
  const auto quarter = [&](int byte) { return byte & 4 ? half(byte).y : half(byte).x; };
  if (bytes & 8) store(address + at(8), half(at(8)));
  if (kElementBytes <= 4 && bytes & 4) store(address + at(4), quarter(at(4)));
  if (kElementBytes <= 2 && bytes & 2) store(address + at(2), uint16_t(quarter(at(2)) >> at(2) % 4 * 8));
  if (kElementBytes <= 1 && bytes & 1) store(address + at(1), uint8_t(quarter(at(1)) >> at(1) % 4 * 8));
}

}  // namespace mmops::cuda
