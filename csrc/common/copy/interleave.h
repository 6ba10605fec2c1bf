// A stack of tensors that differ in strides, along a dimension with few bytes inside it, such as `meshgrid`'s
// outputs along the last. A strided copy for each tensor would write a small part of every target sector.
#pragma once

#include <optional>
#include <vector>

#include "common/base/context.h"
#include "common/base/math.h"

namespace mmops {

// Row r of the target holds elements [r * inner, (r + 1) * inner) of each source in turn.
struct Interleave {
  static constexpr int kAxes = 4, kSources = 64, kColumns = 256;

  struct Source {
    const char* address;
    int64_t strides[kAxes];  // in bytes
  };

  char* target;
  int64_t pitch;  // in bytes
  int element_bytes;
  int rows, inner, count;  // count * inner <= kColumns
  int rank;
  FastDivmod extents[kAxes];  // of a source, innermost first
  Source sources[kSources];

  MMOPS_HOST_DEVICE const char* address(const Source& source, uint32_t element) const {
    const char* address = source.address;
    for (int axis = 0; axis < kAxes; ++axis) {
      if (axis == rank - 1) return address + element * source.strides[axis];
      const uint32_t rest = extents[axis].div(element);
      address += (element - rest * extents[axis].divisor()) * source.strides[axis];
      element = rest;
    }
    return address;
  }
};

// One input of a stack. Its strides count elements, outermost first.
struct StridedInput {
  const char* address;
  const int64_t* strides;
};

// Nothing if the inputs are too large for 32-bit arithmetic, or need more than kAxes axes between them.
std::optional<Interleave> plan_interleave(const std::vector<StridedInput>& inputs,
                                          const std::vector<int64_t>& sizes, int inner, int element_bytes,
                                          char* target, int64_t pitch);

namespace cpu {
void run(const Interleave& job, const Context& context);
}
namespace cuda {
void run(const Interleave& job, const Context& context);
}

}  // namespace mmops
