// Integer arithmetic that the host and the device share.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define MMOPS_HOST_DEVICE __host__ __device__ __forceinline__
#define MMOPS_OUTLINED __host__ __device__ __noinline__
#else
#define MMOPS_HOST_DEVICE inline
#define MMOPS_OUTLINED __attribute__((noinline))
#endif

// Before a loop that device code should not unroll.
#ifdef __CUDA_ARCH__
#define MMOPS_KEEP_LOOP _Pragma("unroll 1")
#else
#define MMOPS_KEEP_LOOP
#endif

namespace mmops {

// Unlike the standard ones, these run on the device, and take constants by value.
template <class T>
MMOPS_HOST_DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MMOPS_HOST_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

MMOPS_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t n, int64_t multiple) { return ceil_div(n, multiple) * multiple; }

// 0 <= i < bound, in one comparison.
MMOPS_HOST_DEVICE constexpr bool within(int64_t i, int64_t bound) { return uint64_t(i) < uint64_t(bound); }

// The first i in [begin, end) for which `before(i)` is false, else `end`. It stays in range even if the
// predicate is not monotonic, so it is safe on unchecked data.
template <class Before>
MMOPS_HOST_DEVICE int64_t partition_point(int64_t begin, int64_t end, Before before) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    if (before(middle))
      begin = middle + 1;
    else
      end = middle;
  }
  return begin;
}

// The bits needed to write `value`.
constexpr int bit_width(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

// The widest access that a thread can make, in bytes.
constexpr int kVecBytes = 16;
// The least that a GPU's memory system moves.
constexpr int kSectorBytes = 32;

// The widest access that every address, pitch and length ORed into `bits` allows.
constexpr int access_width(uint64_t bits) { return 1 << __builtin_ctzll(bits | kVecBytes); }

// Calls `body` with an access width as a compile-time constant.
template <class Body>
auto with_width(int bytes, Body body) {
  switch (bytes) {
    case 1: return body(std::integral_constant<int, 1>());
    case 2: return body(std::integral_constant<int, 2>());
    case 4: return body(std::integral_constant<int, 4>());
    case 8: return body(std::integral_constant<int, 8>());
    default: return body(std::integral_constant<int, 16>());
  }
}

// Division by a multiply and a shift. Both operands must be below 2^31.
class FastDivmod {
 public:
  constexpr FastDivmod(uint32_t value = 1)
      : value_(value),
        shift_(bit_width(value - 1)),
        magic_((((uint64_t(1) << shift_) - value) << 32) / value + 1) {}

  MMOPS_HOST_DEVICE uint32_t divisor() const { return value_; }

  MMOPS_HOST_DEVICE uint32_t div(uint32_t n) const {
    return (uint32_t(uint64_t(n) * magic_ >> 32) + n) >> shift_;
  }

 private:
  uint32_t value_, shift_, magic_;
};

// Division of any number below `bound`: by `FastDivmod` if that allows it, which it nearly always does.
class WideDivmod {
 public:
  constexpr WideDivmod(int64_t divisor = 1, int64_t bound = 0)
      : divisor_(divisor), is_fast_(max(divisor, bound) <= INT32_MAX), fast_(is_fast_ ? divisor : 1) {}

  MMOPS_HOST_DEVICE int64_t divisor() const { return divisor_; }
  MMOPS_HOST_DEVICE int64_t div(int64_t n) const {
    return is_fast_ ? fast_.div(n) : uint64_t(n) / uint64_t(divisor_);
  }

 private:
  int64_t divisor_;
  bool is_fast_;
  FastDivmod fast_;
};

}  // namespace mmops
