// What permute, stack and unstack all come down to: a copy between two strided layouts.
#pragma once

#include <cstdint>
#include <vector>

#include "common/base/context.h"

namespace mmops {

// The stride of the axis that runs across a list of tensors, on the side that is the list. It sorts last,
// and is as aligned as a stride can be.
constexpr int64_t kAcrossTensors = int64_t(1) << 62;

// Strides are in bytes, and never negative.
struct Axis {
  int64_t extent, source, target;
};

// The most tensors in one copy. Their addresses travel as kernel parameters.
constexpr int kTensorsPerCopy = 1024;

// The fewest axes and the longest rows that describe a copy. A row is what is contiguous on both sides: a
// single element, at the least.
struct StridedCopy {
  // `axes` come in any order, and none is empty. One side may be a list, as long as the axis across it.
  StridedCopy(std::vector<Axis> axes, int64_t element_bytes, std::vector<char*> sources,
              std::vector<char*> targets);

  // The widest access that is aligned in every row, on both sides.
  int width() const;
  int64_t rows() const;
  // From the first byte of a source tensor to its last.
  int64_t source_span() const;

  // `tensor` counts along the list, and means nothing to the other side.
  char* source(int tensor) const { return sources[sources.size() > 1 ? tensor : 0]; }
  char* target(int tensor) const { return targets[targets.size() > 1 ? tensor : 0]; }

  int64_t row_bytes;
  std::vector<Axis> axes;  // the target's fastest first
  std::vector<char*> sources, targets;
};

// All the addresses ORed together, for `access_width`.
uint64_t address_bits(const std::vector<char*>& addresses);

namespace cpu {
void run(const StridedCopy& job, const Context& context);
}
namespace cuda {
void run(const StridedCopy& job, const Context& context);
}

}  // namespace mmops
