#include "ops/core/precompiled.h"

#include "ops/core/overlap.h"

namespace mmops {
namespace {

// A dimension, as the distances that it can add to an address: 0, bytes, ..., last * bytes.
struct Stride {
  int64_t bytes, last;
};

using Strides = c10::SmallVector<Stride, 8>;

// The dimensions of all the tensors that have more than one entry, by descending stride.
Strides strides_of(std::initializer_list<const Tensor*> tensors) {
  Strides strides;
  for (const Tensor* tensor : tensors)
    for (int64_t dim = 0; dim < tensor->dim(); ++dim)
      if (tensor->size(dim) > 1)
        strides.push_back({tensor->stride(dim) * tensor->element_size(), tensor->size(dim) - 1});
  std::sort(strides.begin(), strides.end(), [](Stride a, Stride b) { return a.bytes > b.bytes; });
  return strides;
}

int64_t reach_of(c10::ArrayRef<Stride> strides) {
  int64_t reach = 0;
  for (const Stride& stride : strides) reach += stride.bytes * stride.last;
  return reach;
}

// Whether the dimensions can add up to a distance in [low, high]. True once `tries` has run out.
bool can_reach(c10::ArrayRef<Stride> strides, int64_t low, int64_t high, int& tries) {
  if (high < 0 || low > reach_of(strides)) return false;
  if (low <= 0 || --tries < 0) return true;
  const int64_t bytes = strides[0].bytes;
  int64_t last = 0;
  for (; !strides.empty() && strides[0].bytes == bytes; strides = strides.slice(1)) last += strides[0].last;
  const int64_t least = ceil_div(std::max<int64_t>(low - reach_of(strides), 0), bytes);
  for (int64_t i = least; i <= std::min(last, high / bytes); ++i)
    if (can_reach(strides, low - i * bytes, high - i * bytes, tries)) return true;
  return false;
}

}  // namespace

bool may_overlap_itself(const Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return false;
  const Strides strides = strides_of({&tensor});
  for (size_t i = 0; i < strides.size(); ++i)
    if (strides[i].bytes <= reach_of(c10::ArrayRef<Stride>(strides).slice(i + 1))) return true;
  return false;
}

// Two elements meet where one's distance from the start of `a` and the other's from the end of `b` add up to
// the distance between those two.
bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const auto address = [](const Tensor& tensor) { return reinterpret_cast<intptr_t>(data_of(tensor)); };
  const int64_t distance = address(b) + reach_of(strides_of({&b})) - address(a);
  int tries = 1 << 12;
  return can_reach(strides_of({&a, &b}), distance - a.element_size() + 1, distance + b.element_size() - 1,
                   tries);
}

Tensor apart_from(const Tensor& target, const Tensor& input) {
  return may_overlap(target, input) ? input.clone() : input;
}

}  // namespace mmops
