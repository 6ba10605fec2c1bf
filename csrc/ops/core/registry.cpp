#include "ops/core/precompiled.h"

#include "ops/core/registry.h"

#include "ops/core/legacy_vmap.h"

namespace mmops {
std::string declare(torch::Library& library, const char* schema) {
  const c10::FunctionSchema parsed = torch::schema(schema);
  const char* name = parsed.name().c_str();
  // Kernels take any strides, so a compiler need not copy an input into the layout that eager mode gave it.
  library.def(schema, {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  library.impl(name, torch::dispatch(c10::DispatchKey::Batched,
                                     torch::CppFunction::makeFromBoxedFunction<call_per_sample>()));
  if (parsed.is_mutable())
    for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})
      library.impl(name, torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  return name;
}

TORCH_LIBRARY(mmops, library) {
  // Raises the fault that a CUDA device has recorded, if any, without waiting for it.
  library.def("_raise_fault(int device) -> ()", [](int64_t device) {
#ifdef MMOPS_WITH_CUDA
    const Backend backend("check_errors", c10::Device(c10::kCUDA, device));
#endif
  });
}

}  // namespace mmops
