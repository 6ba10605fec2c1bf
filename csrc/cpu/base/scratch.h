// Scratch memory from PyTorch's allocator, where its profiler sees it.
#pragma once

#include <c10/core/CPUAllocator.h>

namespace mmops::cpu {

// An uninitialised array.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t count) : memory_(c10::GetCPUAllocator()->allocate(count * sizeof(T))) {}

  T* get() const { return static_cast<T*>(memory_.get()); }
  T& operator[](int64_t i) const { return get()[i]; }

 private:
  c10::DataPtr memory_;
};

}  // namespace mmops::cpu
