// The job that goes before an attention library, which trusts its offsets and writes only the rows that they
// name.
#pragma once

#include "common/base/context.h"
#include "common/base/operands.h"

namespace mmops {

// Checks the offsets of sequences, lists them as a library takes them, and zeroes the results' rows that lie
// outside them all. After a fault, every sequence is empty. Each output is optional.
struct CheckSequences {
  static constexpr int kMaxPitches = 5, kMaxCleared = 3;

  struct Lists {
    int64_t capacity;  // sequences past the last are empty
    int32_t* starts;   // [capacity + 1]
    int32_t* lengths;  // [capacity]
    // [kMaxPitches, scaled_size()]: the starts in elements, for rows that are each of `pitches` apart.
    int64_t* scaled;
    int64_t pitches[kMaxPitches];

    // Even, so that each list is aligned.
    MMOPS_HOST_DEVICE int64_t scaled_size() const { return capacity / 2 * 2 + 2; }
  };

  // Rows of `words` words. Strides count words too.
  struct Cleared {
    uint32_t* data;
    int64_t words, row_stride, word_stride;
  };

  Indices offsets;
  int64_t rows, max_length;
  Lists lists;
  Cleared cleared[kMaxCleared];

  MMOPS_HOST_DEVICE int64_t count() const { return offsets.count - 1; }
  MMOPS_HOST_DEVICE int64_t start(int64_t s) const { return offsets[min(s, count())]; }

  // For s in [0, count()], so that a lone offset is checked too.
  MMOPS_HOST_DEVICE bool is_sound(int64_t s, const Faults& faults) const {
    const int64_t begin = start(s), end = start(s + 1);
    const Span span = checked_span(begin, end, rows, faults);
    if (span.size() > max_length) faults.report(FaultKind::kLength, span.size(), max_length);
    return span.begin == begin && span.end == end && span.size() <= max_length;
  }

  // For s in [0, lists.capacity].
  MMOPS_HOST_DEVICE void list(int64_t s, bool are_sound) const {
    const int64_t begin = are_sound ? start(s) : 0, end = are_sound ? start(s + 1) : 0;
    if (lists.starts) lists.starts[s] = begin;
    if (lists.lengths && s < lists.capacity) lists.lengths[s] = end - begin;
    if (lists.scaled)
      for (int p = 0; p < kMaxPitches; ++p)
        lists.scaled[p * lists.scaled_size() + s] = begin * lists.pitches[p];
  }

  MMOPS_HOST_DEVICE Span covered(bool are_sound) const {
    return are_sound ? Span{start(0), start(count())} : Span{};
  }

  // Zeroes the i-th row outside `covered`, as one of `lanes` that share the work.
  MMOPS_HOST_DEVICE void clear(int64_t i, Span covered, int lane = 0, int lanes = 1) const {
    const int64_t row = i < covered.begin ? i : i + covered.size();
    for (const Cleared& tensor : cleared)
      for (int64_t word = lane; word < tensor.words; word += lanes)
        tensor.data[row * tensor.row_stride + word * tensor.word_stride] = 0;
  }
};

namespace cpu {
void run(const CheckSequences& job, const Context& context);
}
namespace cuda {
void run(const CheckSequences& job, const Context& context);
}

}  // namespace mmops
