#include "ops/registry.h"

#include <ATen/core/LegacyTypeDispatch.h>

namespace mmops {
namespace {

void bump_versions(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  c10::SmallVector<Tensor, 2> written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].alias_info()) continue;
    written.push_back(torch::jit::peek(*stack, i, arguments.size()).toTensor());
  }
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  for (const Tensor& tensor : written) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace

std::string declare(torch::Library& library, const char* schema, bool is_composite) {
  using torch::CppFunction;
  const c10::FunctionSchema parsed = torch::schema(schema);
  const char* name = parsed.name().c_str();
  // Kernels take any strides, so a compiler need not copy an input into the layout that eager mode gave it.
  library.def(schema, {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  if (parsed.is_mutable()) {
    if (!is_composite)
      library.impl(name, torch::dispatch(c10::DispatchKey::ADInplaceOrView,
                                         CppFunction::makeFromBoxedFunction<&bump_versions>()));
    for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})
      library.impl(name, torch::dispatch(key, CppFunction::makeFallthrough()));
  }
  return name;
}

TORCH_LIBRARY(mmops, library) {
  // Raises the fault that a CUDA device has recorded, if any, without waiting for it.
  library.def("_raise_fault(int device) -> ()", [](int64_t device) {
#ifdef MMOPS_WITH_CUDA
    cuda::open_backend("check_errors", c10::Device(c10::kCUDA, device));
#endif
  });
}

}  // namespace mmops
