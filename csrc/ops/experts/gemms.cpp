#include "ops/core/precompiled.h"

#include "ops/experts/gemms.h"

#include "common/experts/steps.h"
#include "ops/experts/products.h"

namespace mmops {
namespace {

constexpr int64_t kVecSize = kVecBytes / 2, kMostExtent = int64_t(1) << 28;  // so that sums of them are ints

enum class Choice { kBest, kPortable, kTorch };

// Read at each call, so that one process can compare them.
Choice choice() {
  const char* value = std::getenv("MMOPS_GROUPED_GEMM");
  const std::string_view name = value ? value : "";
  TORCH_CHECK(name.empty() || name == "portable" || name == "torch",
              "mmops: expected MMOPS_GROUPED_GEMM to be 'portable', 'torch' or empty, but it is '", name,
              "'");
  return name.empty() ? Choice::kBest : name == "portable" ? Choice::kPortable : Choice::kTorch;
}

// An index past int32 stays out of range.
Tensor as_int32(In indices) {
  if (!indices.defined() || indices.scalar_type() == at::kInt)
    return indices.defined() ? indices.contiguous() : indices;
  return indices.clamp(INT32_MIN, INT32_MAX).to(at::kInt).contiguous();
}

// `tensor`, or a copy, whose last dimension runs in whole aligned vectors.
Tensor in_vectors(In tensor) {
  uint64_t bits = reinterpret_cast<uintptr_t>(data_of(tensor));
  for (const int64_t stride : tensor.strides().slice(0, tensor.dim() - 1))
    bits |= stride * tensor.element_size();
  const int64_t pitch = tensor.stride(-2);
  const bool fits =
      tensor.stride(-1) == 1 && tensor.size(-1) <= pitch && pitch <= 2 * kMostExtent && bits % kVecBytes == 0;
  return fits ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

Operand operand_of(In tensor, bool is_k_major, bool is_gathered = false) {
  return {data_of(tensor),
          tensor.dim() == 3 ? 2 * tensor.stride(0) : 0,
          int(2 * tensor.stride(-2)),
          int(tensor.size(-2)),
          int(tensor.size(-1)),
          is_k_major,
          is_gathered};
}

}  // namespace

bool has_torch_kernel(const Backend& backend, at::ScalarType dtype, int64_t groups) {
  constexpr int64_t kMostGroups = 1023;  // it prepares them in one block of threads
  const cuda::DeviceInfo* gpu = backend.gpu();
  return gpu && dtype == at::kBFloat16 && (gpu->major == 9 || gpu->major == 10) && groups <= kMostGroups;
}

void zero_unused_rows(const Backend& backend, In rows, In ends) {
  const int32_t* last = ends.numel() == 0 ? nullptr : ends.const_data_ptr<int32_t>() + ends.numel() - 1;
  const ZeroUnusedRows step{last, data_of(rows), rows.size(0), row_bytes(rows)};
  backend.for_each(step, step.steps());
}

bool Gemms::serve(const Backend& backend, at::ScalarType dtype, int64_t rows, int64_t groups, int64_t side,
                  int64_t other_side) {
  const cuda::DeviceInfo* gpu = backend.gpu();
  if (!gpu || gpu->architecture < 80 || c10::elementSize(dtype) != 2 || (side | other_side) % kVecSize != 0)
    return false;
  const auto [least, most] = std::minmax({rows, groups, side, other_side});
  if (least == 0 || most > kMostExtent) return false;
  const Choice chosen = choice();
  // torch's kernel is faster than our portable one.
  return chosen == Choice::kBest ? gpu->has_wgmma || !has_torch_kernel(backend, dtype, groups)
                                 : chosen == Choice::kPortable;
}

Gemms::Gemms(const Backend& backend, In offsets, int64_t rows, In source, int64_t choices)
    : backend_(backend),
      offsets_(as_int32(offsets)),
      source_(as_int32(source)),
      groups_{offsets_.const_data_ptr<int32_t>(), int(offsets.numel() - 1), int(rows),
              source.defined() ? source_.const_data_ptr<int32_t>() : nullptr, FastDivmod(choices)} {}

Gemms::Rows Gemms::packed(In rows) { return {in_vectors(rows), false}; }
Gemms::Rows Gemms::gathered(In tokens) { return {in_vectors(tokens), true}; }

template <class Epilogue>
void Gemms::product(const Rows& rows, In matrices, const Epilogue& epilogue, bool is_second) const {
  const bool is_k_major = is_transposed(matrices);
  const Tensor b = in_vectors(is_k_major ? matrices.mT() : matrices);
  GroupedGemm<Epilogue> job{groups_,
                            operand_of(rows.tensor, true, rows.is_gathered),
                            operand_of(b, is_k_major),
                            int(matrices.size(2) / Epilogue::kParts),
                            dtype_of(b),
                            epilogue,
                            choice() == Choice::kPortable};
  job.is_second = is_second && data_of(b) == data_of(matrices);
  if (!rows.is_gathered) job.groups.source = nullptr;
  backend_.run_on_gpu(job);
}

template void Gemms::product(const Rows&, In, const StoreProduct&, bool) const;
template void Gemms::product(const Rows&, In, const GateProduct&, bool) const;
template void Gemms::product(const Rows&, In, const GateProductBackward&, bool) const;

void Gemms::outer(const Rows& a, const Rows& b, In out) const {
  if (is_transposed(out)) return outer(b, a, out.mT());
  backend_.run_on_gpu(GroupedGemm<StoreProduct>{groups_,
                                                operand_of(a.tensor, false, a.is_gathered),
                                                operand_of(b.tensor, false, b.is_gathered),
                                                int(out.size(2)),
                                                dtype_of(out),
                                                {data_of(out)},
                                                choice() == Choice::kPortable});
}

}  // namespace mmops
