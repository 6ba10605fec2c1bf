#include "common/copy/interleave.h"

namespace mmops {

std::optional<Interleave> plan_interleave(const std::vector<StridedInput>& inputs,
                                          const std::vector<int64_t>& sizes, int inner, int element_bytes,
                                          char* target, int64_t pitch) {
  Interleave job{target, pitch, element_bytes, 0, inner, int(inputs.size())};
  for (int i = 0; i < job.count; ++i) {
    if (reinterpret_cast<uintptr_t>(inputs[i].address) % element_bytes != 0) return std::nullopt;
    job.sources[i].address = inputs[i].address;
  }

  int64_t elements = 1;
  for (int dim = int(sizes.size()) - 1; dim >= 0; --dim) {
    if (sizes[dim] == 1) continue;
    if ((elements *= sizes[dim]) > INT32_MAX) return std::nullopt;
    const int last = job.rank - 1;
    bool merges = last >= 0;
    for (int i = 0; merges && i < job.count; ++i)
      merges = inputs[i].strides[dim] * element_bytes ==
               job.extents[last].divisor() * job.sources[i].strides[last];
    if (merges) {
      job.extents[last] = FastDivmod(job.extents[last].divisor() * sizes[dim]);
      continue;
    }
    if (job.rank == Interleave::kAxes) return std::nullopt;
    for (int i = 0; i < job.count; ++i)
      job.sources[i].strides[job.rank] = inputs[i].strides[dim] * element_bytes;
    job.extents[job.rank++] = FastDivmod(sizes[dim]);
  }
  job.rows = elements / inner;
  return job;
}

}  // namespace mmops
