// Which library runs a call of attention, and with what plan. It was measured on an H100. These are functions
// of plain numbers, so that a machine with no GPU can test them.
#pragma once

#include <optional>

#include "common/attention/narrow_heads.h"
#include "common/attention/steps.h"

namespace mmops::attention {

enum class Kernel {
  kCpu,         // torch's FlashAttention for the CPU, on each sequence
  kComposed,    // ATen's products, on masked blocks
  kMasked,      // torch's memory-efficient attention, on masked blocks
  kTiledFlash,  // for very many sequences: plain loops for the short ones, and FlashAttention for the rest
  kFlash,       // torch's FlashAttention-2
  kCudnn,       // cuDNN's ragged attention
  kNarrow,      // our own forward, for inference on heads that cuDNN would fill up to 128 channels
};

constexpr const char* kKernelNames[] = {"cpu",   "composed", "masked", "tiled_flash",
                                        "flash", "cudnn",    "narrow"};

// What a device has, and its user allows.
struct Libraries {
  int major;  // of the compute capability, or 0 for the CPU
  bool masked = true, flash = true, cudnn = true;
  bool narrow = false;  // it is built, and the call needs no gradient
};

struct Sizes {
  Dtype dtype;
  int64_t tokens, sequences, max_length, heads, kv_heads, width;
  Band band;
};

// The GPU's libraries take heads of a multiple of this many channels.
constexpr int64_t kWidthMultiple = kPieceSize;

constexpr int64_t kMaxFlashWidth = 256, kMaxFlashSequences = 65'535;

// FlashAttention's backward allocates 128 float32 rows for each sequence. This keeps those linear in the
// tokens.
constexpr int64_t most_flash_sequences(int64_t tokens) { return min(256 + tokens / 16, kMaxFlashSequences); }

// It finds those rows, and one for each token, by 32-bit offsets.
constexpr bool fits_flash_backward(int64_t tokens, int64_t sequences, int64_t heads, int64_t width) {
  return (tokens + 128 * sequences) * heads * round_up(width, 64) <= INT32_MAX;
}

// The tokens in a tile. Each tile gives FlashAttention three sequences. Larger ones would leave longer runs
// to the plain loops.
constexpr int64_t tile_size(int64_t tokens) {
  return max<int64_t>(128, round_up(ceil_div(3 * tokens, kMaxFlashSequences), 64));
}

// The queries in a masked block. ATen's products hold its logits for every head.
constexpr int64_t block_rows(Kernel kernel, int64_t max_length) {
  return kernel == Kernel::kComposed ? 128 : kernel == Kernel::kCpu || max_length <= 256 ? 256 : 1024;
}

// What a plan of cuDNN's is built for. That takes up to a second, so there are few. More sequences than it
// holds take several runs of it.
struct Bucket {
  int64_t sequences, length;

  int64_t runs(const Sizes& sizes) const { return max<int64_t>(ceil_div(sizes.sequences, sequences), 1); }
};

// Each sequence that a plan holds costs 0.2 us in forward and 0.5 us in backward, even if it is empty. Its
// length costs nothing, except in the backward of other widths than these. That visits every row that the
// plan holds, at 1.2 ns for 16 heads, and may have scratch for each.
constexpr bool pays_for_length(const Sizes& sizes, bool is_backward) {
  return is_backward && sizes.width != 64 && sizes.width != 128 && sizes.width != 256;
}

constexpr int64_t kMaxCudnnLength = 1 << 17, kCudnnRows = 1 << 16;

inline std::optional<Bucket> bucket_for(const Sizes& sizes, bool is_backward) {
  if (!pays_for_length(sizes, is_backward)) {
    if (sizes.max_length > kMaxCudnnLength) return std::nullopt;
    // A language model has few sequences, and a tower may have many.
    return Bucket{sizes.band.is_causal() || sizes.sequences <= 16 ? 16 : 64, kMaxCudnnLength};
  }
  for (const int64_t length : {1024, 4096, 16384})
    if (sizes.max_length <= length) return Bucket{kCudnnRows / length, length};
  return std::nullopt;
}

// cuDNN is 1.1 to 1.9 times as fast as FlashAttention-2, if sequences are long and each run has enough to do.
inline bool is_cudnn_quicker(const Sizes& sizes, int major, bool is_backward) {
  const bool is_plain = sizes.band.is_causal() || sizes.band.right == Band::kEndless;
  const std::optional<Bucket> bucket = bucket_for(sizes, is_backward);
  if (major != 9 || !is_plain || !bucket || sizes.max_length <= 128) return false;
  const int64_t runs = bucket->runs(sizes);
  if (pays_for_length(sizes, is_backward)) return runs * kCudnnRows <= sizes.tokens * sizes.max_length / 128;
  return runs == 1 || sizes.tokens >= 4096 * runs;
}

// Its tiles are large, and each block walks through all the sequences.
inline bool is_narrow_quicker(const Sizes& sizes) {
  const bool fits = sizes.band.right == Band::kEndless && sizes.width <= AttendNarrowHeads::kMaxWidth;
  return fits && sizes.width > 64 && sizes.max_length > 128 && sizes.sequences <= 64 + sizes.tokens / 256;
}

inline Kernel choose_kernel(const Sizes& sizes, const Libraries& has, bool is_backward) {
  if (has.major == 0) return Kernel::kCpu;
  const bool is_16_bit = sizes.dtype == Dtype::kHalf || sizes.dtype == Dtype::kBFloat16;
  if (!has.flash || has.major < 8 || !is_16_bit || sizes.width > kMaxFlashWidth) {
    const bool is_foreign =
        sizes.dtype == Dtype::kDouble || (sizes.dtype == Dtype::kBFloat16 && has.major < 8);
    return has.masked && !is_foreign ? Kernel::kMasked : Kernel::kComposed;
  }
  if (sizes.sequences > most_flash_sequences(sizes.tokens)) return Kernel::kTiledFlash;
  if (has.narrow && !is_backward && is_narrow_quicker(sizes)) return Kernel::kNarrow;
  return has.cudnn && is_cudnn_quicker(sizes, has.major, is_backward) ? Kernel::kCudnn : Kernel::kFlash;
}

}  // namespace mmops::attention
