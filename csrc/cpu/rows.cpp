#include "cpu/rows.h"

#include <numeric>

namespace mmops::cpu {
namespace {

// Steps through a row in runs of equal length, with a division only where an axis ends.
class Cursor {
 public:
  Cursor(Row row, int64_t run) : row_(row) {
    const Axes& axes = *row.axes;
    const bool steps_within_run = axes.rank == 1 || axes.size[0] > run;
    step_ = steps_within_run ? run : axes.stride[1];
    period_ = steps_within_run ? axes.size[0] : run * axes.size[1];
  }

  // Must be called for consecutive runs.
  char* at(int64_t byte) {
    if (byte < end_) return address_ += step_;
    end_ = (byte / period_ + 1) * period_;
    return address_ = row_.at(byte);
  }

 private:
  Row row_;
  int64_t step_, period_, end_ = 0;
  char* address_ = nullptr;
};

// `Run` is an integral_constant for the short runs, so that each becomes one move.
template <class Run>
void copy_runs(Row from, Row to, int64_t begin, int64_t end, Run run) {
  Cursor target(to, run);
  if (!from) {
    for (int64_t byte = begin; byte < end; byte += run) std::memset(target.at(byte), 0, run);
    return;
  }
  Cursor source(from, run);
  for (int64_t byte = begin; byte < end; byte += run) std::memcpy(target.at(byte), source.at(byte), run);
}

}  // namespace

void copy_row(Row from, Row to, int64_t begin, int64_t end) {
  if (begin >= end) return;
  if (to.axes->rank == 1 && (!from || from.axes->rank == 1)) {
    from ? std::memcpy(to.data + begin, from.data + begin, end - begin)
         : std::memset(to.data + begin, 0, end - begin);
    return;
  }
  const int64_t run =
      std::gcd(std::gcd(to.axes->size[0], from ? from.axes->size[0] : 0), std::gcd(begin, end));
  switch (run) {
    case 1: return copy_runs(from, to, begin, end, std::integral_constant<int64_t, 1>{});
    case 2: return copy_runs(from, to, begin, end, std::integral_constant<int64_t, 2>{});
    case 4: return copy_runs(from, to, begin, end, std::integral_constant<int64_t, 4>{});
    case 8: return copy_runs(from, to, begin, end, std::integral_constant<int64_t, 8>{});
    default: return copy_runs(from, to, begin, end, run);
  }
}

}  // namespace mmops::cpu
