// Attention of one token of each row over a paged cache, and the writes to that cache.
//
// Note [Tables of addresses]
// A CUDA graph keeps the pointers that its kernels were given, but `generate` allocates pages as it goes and
// frees them after each call. So its table holds the pages' addresses in place of their numbers. To a kernel
// that is a pool of pages which starts at address 0, and whose pages are one byte apart.
#pragma once

#include "common/base/context.h"
#include "common/move/move_rows.h"

namespace mmops {

// So that a token's number, and that of one a little past it, fit in 32 bits.
constexpr int64_t kMaxCachedTokens = 1 << 30;

// `[rows, heads, channels]`. All strides in this file count bytes.
struct StridedHeads {
  char* data = nullptr;
  int64_t row_stride, head_stride, channel_stride;

  template <class T>
  MMOPS_HOST_DEVICE T& at(int64_t row, int64_t head, int64_t channel) const {
    return *reinterpret_cast<T*>(data + row * row_stride + head * head_stride + channel * channel_stride);
  }
};

// `[pages, tokens, heads, channels]`.
struct Pages {
  uintptr_t address;
  int64_t page_stride, token_stride, head_stride, channel_stride;

  // Whether each head's channels can be read in whole vectors.
  bool has_vectors(int element_bytes) const {
    const uint64_t bits = address | token_stride | head_stride | (page_stride == 1 ? 0 : page_stride);
    return channel_stride == element_bytes && access_width(bits) == kVecBytes;
  }
};

// An int32 or int64 matrix, or a vector as its one column.
struct IndexMatrix {
  const char* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;
  bool is_int64 = false;

  MMOPS_HOST_DEVICE int64_t operator()(int64_t row, int64_t column = 0) const {
    const char* at = data + row * row_stride + column * column_stride;
    return is_int64 ? *reinterpret_cast<const int64_t*>(at) : *reinterpret_cast<const int32_t*>(at);
  }
};

struct PagedCache {
  Pages keys, values;
  IndexMatrix table, ends;
  IndexMatrix firsts;  // optional: each row's tokens before this one are padding
  FastDivmod page_size;
  int64_t pages, capacity;  // in the pool; and the tokens that a row of the table can name
  int64_t window, chunk;    // or 0, if it has none

  // The tokens that a row sees.
  MMOPS_HOST_DEVICE Span seen(int64_t row, const Faults& faults) const {
    const int64_t end = ends(row), first = firsts.data ? max<int64_t>(firsts(row), 0) : 0;
    if (!within(end, capacity + 1)) faults.report(FaultKind::kBinCount, end, capacity);
    if (end > capacity || first >= end) return {};
    const int64_t behind = chunk ? uint32_t(end - 1 - first) % uint32_t(chunk) + 1 : end - first;
    return {end - (window ? min(window, behind) : behind), end};
  }

  MMOPS_HOST_DEVICE int64_t page_of(int64_t row, int token) const { return table(row, page_size.div(token)); }

  // The first channel of a token's key or value, or null if its page is a fault.
  MMOPS_HOST_DEVICE char* locate(const Pages& part, int64_t page, int token, int64_t head,
                                 const Faults& faults) const {
    const int place = token - page_size.div(token) * page_size.divisor();
    if (!faults.check(FaultKind::kIndex, page, pages)) return nullptr;
    return reinterpret_cast<char*>(part.address + page * part.page_stride + place * part.token_stride +
                                   head * part.head_stride);
  }
};

// The token that a step of decoding adds to each row, as its projections made it. The query and the key are
// normalised and then turned, and the key and the value become the row's last in the cache.
struct NewToken {
  StridedHeads k, v;                // without data, there is no such token
  const char *q_weight, *k_weight;  // optional: contiguous weights of an RMSNorm of each head
  float eps, offset;                // of those norms
  const char *cos, *sin;            // optional: `[rows, turned]` and contiguous, as in `Rotary`
  int turned;
  bool is_interleaved;
};

struct PagedAttention {
  StridedHeads q, out;
  PagedCache cache;
  int64_t rows, heads, kv_heads, width;
  double scale;
  Dtype dtype;
  NewToken token = {};  // only if `runs_on_tensor_cores`

  MMOPS_HOST_DEVICE int64_t group() const { return heads / kv_heads; }

  bool runs_on_tensor_cores(const cuda::DeviceInfo* gpu) const {
    const bool is_half = dtype == Dtype::kHalf || dtype == Dtype::kBFloat16;
    return gpu && gpu->architecture >= 80 && is_half && width % 8 == 0 && width <= 256 &&
           cache.keys.has_vectors(2) && cache.values.has_vectors(2);
  }
};

// A step for each byte of a `NewToken`'s keys: it stores that byte, and the value's, at the end of its row.
struct StoreNewToken {
  PagedCache cache;
  const char *k, *v;  // contiguous
  int64_t kv_heads, head_bytes;

  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults& faults) const {
    const int64_t row = i / head_bytes / kv_heads, head = i / head_bytes % kv_heads;
    const Span seen = cache.seen(row, faults);
    if (seen.size() == 0) return;
    const int64_t page = cache.page_of(row, seen.end - 1);
    if (char* key = cache.locate(cache.keys, page, seen.end - 1, head, faults)) key[i % head_bytes] = k[i];
    if (char* value = cache.locate(cache.values, page, seen.end - 1, head, faults))
      value[i % head_bytes] = v[i];
  }
};

// The route of `append_kv_`: the keys, and then the values.
struct AppendRoute : RouteTraits {
  static constexpr bool kInPlace = true;

  Rows from[2], to[2];
  Indices slots;

  int64_t moves() const { return 2 * slots.count; }
  Access access() const { return from[0].access() | from[1].access() | to[0].access() | to[1].access(); }

  MMOPS_HOST_DEVICE Move operator()(int64_t i, const Faults& faults) const {
    const int part = i >= slots.count;
    const int64_t token = i - part * slots.count, slot = slots[token];
    if (slot == -1 || !faults.check(FaultKind::kIndex, slot, to[part].count)) return {};
    return {from[part][token], to[part][slot]};
  }
};

namespace cpu {
void run(const PagedAttention& job, const Context& context);
}
namespace cuda {
void run(const PagedAttention& job, const Context& context);
}

}  // namespace mmops
