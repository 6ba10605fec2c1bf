// How TMA finds a panel. See Note [Panels].
//
// TMA fills with zeros what is out of a map's bounds. That must also serve where k runs over the rows of a
// group, which may begin anywhere. So those rows get two axes with one pitch: a row within the box, and the
// row at which the group's part of the box begins. The first step's box starts below 0 on the first axis, and
// the last ends with the group.
#pragma once

#include <cuda.h>

#include "cuda/experts/panels.cuh"

namespace mmops::cuda::experts {

template <class Job>
CUtensorMap map_of(const Job& job, const Operand& operand, const Context& context) {
  static const auto encode = [&] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    context.check_launch(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    context.check_launch(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  CUtensorMap map{};
  if (operand.is_gathered) return map;
  const cuuint64_t pitch = operand.pitch, group_pitch = operand.group_pitch, rows = operand.rows;
  const cuuint64_t sizes[] = {cuuint64_t(operand.columns), job.is_outer() ? kPanelSide : rows,
                              job.is_outer() ? rows
                              : group_pitch  ? job.groups.count
                                             : 1};
  const cuuint64_t pitches[] = {pitch, group_pitch ? group_pitch : pitch};
  const cuuint32_t box[] = {kPanelSide, kPanelSide, 1}, steps[] = {1, 1, 1};
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<char*>(operand.data), sizes, pitches, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
    context.check_launch(cudaErrorInvalidValue);
  return map;
}

// The box of the panel that starts at `k`, and at `start` along m or n.
template <bool kIsOuter, bool kIsKMajor>
__device__ int3 box_at(const Operand& operand, const Tile& tile, int start, int k) {
  if constexpr (kIsOuter) return {start, min(k - tile.k.begin, 0), max(k, tile.k.begin)};
  return {kIsKMajor ? k : start, kIsKMajor ? start : k, operand.group_pitch ? tile.group : 0};
}

}  // namespace mmops::cuda::experts
