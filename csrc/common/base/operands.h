// Tensors as kernels see them: a pointer and byte strides.
#pragma once

#include "common/base/axes.h"
#include "common/base/scalars.h"

namespace mmops {

// Memory that is safe to load: a tensor's span, and perhaps a few bytes of its storage at either end.
struct Bounds {
  const char *begin = nullptr, *end = nullptr;
};

// One row. Its axes count bytes, so the innermost is a contiguous run of at least one element.
struct Row {
  char* data = nullptr;
  const Axes* axes = nullptr;
  Bounds tensor;  // see Note [Straddling loads]

  MMOPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MMOPS_HOST_DEVICE char* at(int64_t byte) const { return data + axes->offset(byte); }
};

// The alignment and contiguity of some rows, by which an engine picks its accessor. `|` combines tensors.
struct Access {
  uint64_t bits = 0;             // every address, stride and length ORed together, for `access_width`
  bool contiguous = true;        // within each row
  int64_t transposed_bytes = 0;  // the size of the tensors whose rows are columns in memory

  int width() const { return access_width(bits); }
  Access operator|(Access other) const {
    return {bits | other.bits, contiguous && other.contiguous, transposed_bytes + other.transposed_bytes};
  }

  // How much of each row a launch should take. The rows of a transposed matrix share their sectors with their
  // neighbours, which may be reached much later. Those are still cached if a launch keeps to a slab of
  // columns that takes about `cached_bytes`.
  int64_t slab_bytes(int64_t row_bytes, int64_t cached_bytes) const {
    if (transposed_bytes <= cached_bytes) return row_bytes;
    const int64_t sectors = ceil_div(row_bytes, kSectorBytes * ceil_div(transposed_bytes, cached_bytes));
    return min(sectors * kSectorBytes, row_bytes);
  }
};

// A tensor whose leading dimensions number its rows. An absent one has no data and no rows.
struct Rows {
  char* data = nullptr;
  int64_t count = 0;
  Bounds bounds;
  Axes outer, inner;  // from a row's number to its start; from a byte of a row to its offset

  MMOPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MMOPS_HOST_DEVICE Row operator[](int64_t row) const { return {data + outer.offset(row), &inner, bounds}; }

  Access access() const {
    const bool is_transposed = inner.rank > 1 && outer.rank > 0 && outer.stride[0] < kSectorBytes;
    return {reinterpret_cast<uintptr_t>(data) | outer.stride_bits() | inner.size[0] | inner.stride_bits(1),
            inner.rank <= 1, is_transposed ? bounds.end - bounds.begin : 0};
  }
};

// An index as loaded, not yet widened to int64. A thread stalls on the first use of a load, so putting off
// the conversion keeps several loads in flight.
struct Index {
  int32_t low, high;
  bool is_int64;

  MMOPS_HOST_DEVICE static Index of(int64_t value) { return {int32_t(value), int32_t(value >> 32), true}; }
  MMOPS_HOST_DEVICE operator int64_t() const {
    return is_int64 ? int64_t(uint64_t(high) << 32 | uint32_t(low)) : low;
  }
};

// An int32 or int64 tensor, read in flat order.
struct Indices {
  const char* data = nullptr;
  int64_t count = 0;
  bool is_int64 = false;
  Axes axes;

  MMOPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  MMOPS_HOST_DEVICE Index load(int64_t position) const {
    const auto* halves = reinterpret_cast<const int32_t*>(data + axes.offset(position));
    return {halves[0], halves[is_int64], is_int64};
  }
  MMOPS_HOST_DEVICE int64_t operator[](int64_t position) const { return load(position); }
};

// A tensor of bools or of any integer type: keys, token types and masks.
struct Labels {
  const char* data = nullptr;
  int64_t count = 0;
  uint8_t bytes = 1;
  bool is_signed = false;
  Axes axes;

  // Calls `f(Type<T>{})` with the unsigned type as wide as a label.
  template <class F>
  MMOPS_HOST_DEVICE void visit(F f) const {
    switch (bytes) {
      case 1: return f(Type<uint8_t>{});
      case 2: return f(Type<uint16_t>{});
      case 4: return f(Type<uint32_t>{});
      default: return f(Type<uint64_t>{});
    }
  }

  template <class Bits>
  MMOPS_HOST_DEVICE Bits load(int64_t position) const {
    return *reinterpret_cast<const Bits*>(data + axes.offset(position));
  }

  // A uint64 past the largest int64 saturates, so that it is not taken for padding.
  template <class Bits>
  MMOPS_HOST_DEVICE int64_t decode(Bits bits) const {
    return is_signed ? int64_t(std::make_signed_t<Bits>(bits)) : int64_t(min<uint64_t>(bits, INT64_MAX));
  }

  MMOPS_HOST_DEVICE int64_t operator[](int64_t position) const {
    int64_t label = 0;
    visit([&](auto type) { label = decode(load<typename decltype(type)::type>(position)); });
    return label;
  }
};

// A factor for each row, in the rows' dtype or in float32.
struct Weights {
  const char* data = nullptr;
  int64_t count = 0;
  bool is_float32 = false;
  Axes axes;

  MMOPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  template <class T>
  MMOPS_HOST_DEVICE Accumulator<T> get(int64_t position) const {
    const char* address = data + axes.offset(position);
    return is_float32 ? Accumulator<T>(*reinterpret_cast<const float*>(address))
                      : Accumulator<T>(*reinterpret_cast<const T*>(address));
  }
};

// Whether a job is needed, if only the device knows: a count that an earlier kernel wrote, and that may be 0.
// The CPU's kernels do not look, since there the op itself can.
struct Condition {
  const int32_t* count = nullptr;  // none: it is needed

  MMOPS_HOST_DEVICE bool is_false() const { return count && *count == 0; }
};

}  // namespace mmops
