// Claims on the CPU, in order.
#include "common/reduce/claims.h"

#include <algorithm>
#include <utility>

namespace mmops::cpu {

void run(const Claims& job, const Context& context) {
  constexpr int kBatch = 16;
  std::fill_n(job.sources, job.links.to_rows, -1);
  int32_t lost = 0;
  for (int64_t first = 0; first < job.links.to.count; first += kBatch) {
    Links::Link links[kBatch];
    job.links.find(first, 1, links, context.faults);
    for (const auto [from, to] : links) lost += to >= 0 && std::exchange(job.sources[to], from) >= 0;
  }
  *job.lost() = lost;
}

}  // namespace mmops::cpu
