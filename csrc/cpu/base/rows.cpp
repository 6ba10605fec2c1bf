#include "cpu/base/rows.h"

#include <algorithm>
#include <numeric>

namespace mmops::cpu {
namespace {

// The evenly spaced runs of a row from one of its bytes on, which end where an axis does.
struct Stretch {
  char* address;
  int64_t step, end;

  Stretch(Row row, int64_t byte, int64_t run) : address(row.at(byte)) {
    const Axes& axes = *row.axes;
    const bool steps_within_run = axes.rank == 1 || axes.size[0] > run;
    const int64_t period = steps_within_run ? axes.size[0] : run * axes.size[1];
    step = steps_within_run ? run : axes.stride[1];
    end = (byte / period + 1) * period;
  }
};

// `Run` is an integral_constant for the short runs, so that each becomes one move.
template <class Run>
void copy_runs(Row from, Row to, int64_t begin, int64_t end, Run run) {
  while (begin < end) {
    const Stretch target(to, begin, run), source = from ? Stretch(from, begin, run) : target;
    const int64_t count = (std::min({end, target.end, source.end}) - begin) / run;
    if (from)
      for (int64_t i = 0; i < count; ++i)
        std::memmove(target.address + i * target.step, source.address + i * source.step, run);
    else
      for (int64_t i = 0; i < count; ++i) std::memset(target.address + i * target.step, 0, run);
    begin += count * run;
  }
}

// Outside these lengths the library's copy is as good. From a page on it is up to a third faster on an AMD
// EPYC.
constexpr int64_t kFewestLines = 4, kMaxLines = 63;

using HalfLine = char __attribute__((vector_size(kLineBytes / 2), aligned(1), may_alias));

}  // namespace

// Prefetches `next`: a store must first read its line, and the hardware's prefetcher restarts at every row.
MMOPS_VECTORIZED void copy_lines(char* to, const char* from, int64_t bytes, const char* next) {
  if (bytes < kFewestLines * kLineBytes || bytes > kMaxLines * kLineBytes) {
    std::memmove(to, from, bytes);
    return;
  }
  const auto copy_line = [=](int64_t byte) {
    __builtin_prefetch(next + byte, /*for writing*/ 1);
    for (int half = 0; half < 2; ++half)
      reinterpret_cast<HalfLine*>(to + byte)[half] = reinterpret_cast<const HalfLine*>(from + byte)[half];
  };
  const int64_t last = bytes - kLineBytes;
  for (int64_t byte = 0; byte < last; byte += kLineBytes) copy_line(byte);
  copy_line(last);
}

void copy_row(Row from, Row to, int64_t begin, int64_t end) {
  if (begin >= end) return;
  if (to.axes->rank == 1 && (!from || from.axes->rank == 1)) {
    from ? std::memmove(to.data + begin, from.data + begin, end - begin)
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
