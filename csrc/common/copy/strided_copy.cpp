#include "common/copy/strided_copy.h"

#include <algorithm>

#include "common/base/math.h"

namespace mmops {
namespace {

bool continues(const Axis& inner, const Axis& outer) {
  if (inner.source == kAcrossTensors || inner.target == kAcrossTensors) return false;
  return outer.source == inner.extent * inner.source && outer.target == inner.extent * inner.target;
}

}  // namespace

StridedCopy::StridedCopy(std::vector<Axis> unmerged, int64_t element_bytes, std::vector<char*> sources,
                         std::vector<char*> targets)
    : sources(std::move(sources)), targets(std::move(targets)) {
  std::sort(unmerged.begin(), unmerged.end(),
            [](const Axis& a, const Axis& b) { return a.target < b.target; });
  Axis row{element_bytes, 1, 1};
  for (const Axis& axis : unmerged) {
    if (axis.extent == 1) continue;
    Axis& inner = axes.empty() ? row : axes.back();
    if (continues(inner, axis)) {
      inner.extent *= axis.extent;
    } else {
      axes.push_back(axis);
    }
  }
  row_bytes = row.extent;
}

int StridedCopy::width() const {
  uint64_t bits = row_bytes | address_bits(sources) | address_bits(targets);
  for (const Axis& axis : axes) bits |= axis.source | axis.target;
  return access_width(bits);
}

int64_t StridedCopy::rows() const {
  int64_t rows = 1;
  for (const Axis& axis : axes) rows *= axis.extent;
  return rows;
}

int64_t StridedCopy::source_span() const {
  int64_t span = row_bytes;
  for (const Axis& axis : axes)
    if (axis.source != kAcrossTensors) span += (axis.extent - 1) * axis.source;
  return span;
}

uint64_t address_bits(const std::vector<char*>& addresses) {
  uint64_t bits = 0;
  for (const char* address : addresses) bits |= reinterpret_cast<uintptr_t>(address);
  return bits;
}

}  // namespace mmops
