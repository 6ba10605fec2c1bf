#include "common/copy/row_plan.h"

namespace mmops {
namespace {

// Shares of copy speed on an H100, row by row against tiled: 64-byte rows, 80% against 95%; misaligned rows
// of 200 bytes, 91% against 97%, and of 1.4 KB, 101% against 86%.
constexpr int kShortestAlignedRow = 512;
constexpr int kShortestMisalignedRow = 1024;

}  // namespace

std::optional<RowPlan> plan_rows(const StridedCopy& copy) {
  const int slack = kVecBytes - copy.width();  // how far into a vector a row can start
  if (copy.row_bytes < (slack == 0 ? kShortestAlignedRow : kShortestMisalignedRow)) return std::nullopt;

  const int64_t vecs = ceil_div(copy.row_bytes + slack, kVecBytes);
  if (copy.axes.size() > RowPlan::kAxes || copy.rows() * vecs > INT32_MAX / 2) return std::nullopt;

  RowPlan plan{{}, copy.row_bytes, copy.source_span(), slack == 0, int(vecs)};
  for (const Axis& axis : copy.axes) plan.rows.add_axis(axis.extent, step_along(axis));
  return plan;
}

}  // namespace mmops
