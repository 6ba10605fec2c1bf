// Registering kernels, and calling ops back through the dispatcher.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/CallOnce.h>
#include <torch/library.h>

#include "ops/core/op.h"

namespace mmops {

using In = const Tensor&;
using OptionalIn = const OptionalTensor&;

// An op as a function: `const Call<Tensor(const Tensor&)> name{"name"}`. Calls go through the dispatcher,
// and so are differentiated and traced like any other.
template <class Signature>
class Call;

template <class Result, class... Args>
class Call<Result(Args...)> {
 public:
  constexpr explicit Call(const char* name) : name_(name) {}

  const char* name() const { return name_; }

  Result operator()(Args... args) const {
    c10::call_once(found_, [&] {
      const std::string qualified = std::string("mmops::") + name_;
      handle_ =
          c10::Dispatcher::singleton().findSchemaOrThrow(qualified.c_str(), "").typed<Result(Args...)>();
    });
    return handle_->call(std::forward<Args>(args)...);
  }

 private:
  const char* name_;
  mutable c10::once_flag found_;
  mutable std::optional<c10::TypedOperatorHandle<Result(Args...)>> handle_;
};

// Declares a schema and returns its name. If it writes to arguments, lazy conjugates and negatives will reach
// its kernel: see Note [Lazy conjugates and negatives].
std::string declare(torch::Library& library, const char* schema);

// Defines an op. Its shape function is the Meta kernel, and its one kernel serves every `Backend`. Calls with
// None or a sparse tensor reach that kernel too, so that its checks can name the cause.
template <auto shape, auto kernel>
std::string define(torch::Library& library, const char* schema) {
  const std::string name = declare(library, schema);
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(*shape)));
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(*kernel)));
  return name;
}

// The same, with its Autograd kernel.
template <auto shape, auto kernel, auto autograd>
void define(torch::Library& library, const char* schema) {
  library.impl(define<shape, kernel>(library, schema).c_str(),
               torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(*autograd)));
}

// The same, for an op with no derivative.
template <auto shape, auto kernel>
void define_discrete(torch::Library& library, const char* schema) {
  library.impl(define<shape, kernel>(library, schema).c_str(),
               torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

// Defines an op that the patch calls only eagerly or in a capture, and with no gradient. It has no shape
// function, since no traced program may hold it.
template <auto kernel>
void define_for_inference(torch::Library& library, const char* schema) {
  library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(*kernel)));
}

// Bumps the versions of the arguments that an op writes. Without it their gradients would be silently wrong.
template <auto& op, size_t... kWritten, class... Args>
constexpr auto version_bumper(void (*)(Args...)) {
  return +[](Args... args) {
    {
      const at::AutoDispatchBelowADInplaceOrView guard;
      op(args...);
    }
    (std::get<kWritten>(std::tie(args...)).unsafeGetTensorImpl()->bump_version(), ...);
  };
}

// Defines `op`, which writes to the arguments at `kWritten` and returns nothing.
template <auto& op, auto shape, auto kernel, size_t... kWritten>
void define_in_place(torch::Library& library, const char* schema) {
  define<shape, kernel>(library, schema);
  library.impl(op.name(),
               torch::dispatch(c10::DispatchKey::ADInplaceOrView, version_bumper<op, kWritten...>(kernel)));
}

// Defines an op by the ops that it calls, which autograd and tracing see in its place.
template <auto body>
void define_composite(torch::Library& library, const char* schema) {
  library.impl(declare(library, schema).c_str(),
               torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(*body)));
}

}  // namespace mmops
