// The operands of a tile, in shared memory.
//
// Note [Panels]
// A panel is 64 x 64 elements of an operand, laid out as in memory: 64 rows of 128 bytes. Vector v of row r
// is at v ^ (r % 8), the swizzle that TMA writes and wgmma reads, and with which ldmatrix meets no bank
// conflict. A stage is the panels of `a` and of `b` for 64 values of k. Along k, whatever is outside the
// operand or the group is zero: one expert's NaN must not reach another's gradient. With two parts, half of
// the panels of `b` are the gate's and half are those of `up`.
//
// Note [Addresses beside products]
// While the tensor cores run, an integer instruction takes about 8 cycles and a 64-bit product about 30. A
// stage of the Hopper kernel lasts 1,024, so a product for each copy or store would leave it a third idle.
// Addresses are therefore made once, and then only added to.
#pragma once

#include "cuda/experts/schedule.cuh"
#include "cuda/primitives/tensor_cores.cuh"

namespace mmops::cuda::experts {

constexpr int kPanelSide = kStepDepth, kPanelBytes = kPanelSide * kLineBytes;
constexpr int kVecSize = kVecBytes / 2, kRowVecs = kPanelSide / kVecSize;

__device__ __forceinline__ int swizzled(unsigned row, unsigned vec) {
  return row * kLineBytes + (vec ^ row % 8) * kVecBytes;
}

// Hides how an address was made, or the compiler would make it again for each use. See Note [Addresses beside
// products].
template <class Byte>
__device__ __forceinline__ Byte* made_once(Byte* address) {
  asm("" : "+l"(address));
  return address;
}

// Calls `f(Type<T>, whether a is k-major, whether b is)`, the last two as compile-time constants.
template <class Epilogue, class F>
void visit_layout(const GroupedGemm<Epilogue>& job, F f) {
  visit_half(job.dtype, [&](auto type) {
    if constexpr (std::is_same_v<Epilogue, StoreProduct>)
      if (job.is_outer()) return f(type, std::false_type{}, std::false_type{});
    job.b.is_k_major ? f(type, std::true_type{}, std::true_type{})
                     : f(type, std::true_type{}, std::false_type{});
  });
}

}  // namespace mmops::cuda::experts
