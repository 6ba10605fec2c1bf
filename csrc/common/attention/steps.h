// The steps that say which tokens see which. See Note [Attention in parts].
#pragma once

#include "common/base/context.h"
#include "common/base/operands.h"

namespace mmops {

// How far a token sees to either side.
struct Band {
  static constexpr int64_t kEndless = INT32_MAX;

  int64_t left, right;

  MMOPS_HOST_DEVICE bool holds(int64_t i, int64_t j) const { return i - j <= left && j - i <= right; }
  bool is_causal() const { return right == 0; }
};

// The sequence or the span that a token is in. It is empty if there is none.
struct Run {
  int32_t begin = 0, end = 0;

  MMOPS_HOST_DEVICE bool holds(int64_t token) const { return begin <= token && token < end; }
  MMOPS_HOST_DEVICE bool is_within_a_tile(int64_t tile) const {
    return begin < end && begin / tile == (end - 1) / tile;
  }
};

// Each token's sequence, and its span if there are any.
struct FindRuns {
  const int32_t* starts;  // checked
  int64_t count;
  Indices spans, sorted_spans, order;  // the last two are a stable sort of the first
  Run *sequence_of, *span_of;

  MMOPS_HOST_DEVICE void operator()(int64_t token, const Faults& faults) const {
    const int64_t next = partition_point(0, count + 1, [&](int64_t s) { return starts[s] <= token; });
    const bool is_inside = 0 < next && next <= count;
    const Run sequence = is_inside ? Run{starts[next - 1], starts[next]} : Run{};
    sequence_of[token] = sequence;
    if (span_of)
      span_of[token] = is_inside && spans[token] >= 0 ? span(spans[token], sequence, faults) : Run{};
  }

  MMOPS_HOST_DEVICE Run span(int64_t number, Run sequence, const Faults& faults) const {
    const auto place_of = [&](int64_t token) {
      return partition_point(0, order.count, [&](int64_t place) {
        return sorted_spans[place] < number || (sorted_spans[place] == number && order[place] < token);
      });
    };
    const int64_t first = place_of(sequence.begin), last = place_of(sequence.end) - 1;
    if (order[last] - order[first] == last - first) return {int32_t(order[first]), int32_t(order[last] + 1)};
    faults.report(FaultKind::kBrokenSpan, number, sequence.begin);
    return {};
  }
};

// Pairs of tokens: those of a run of `near` that the band holds, and those of a run of `far` that it does
// not. Either may be absent.
struct Pairs {
  const Run *near, *far;
  Band band;

  MMOPS_HOST_DEVICE bool holds(int64_t i, int64_t j) const {
    const Run* runs = band.holds(i, j) ? near : far;
    return runs && runs[i].holds(j);
  }
};

// `count` dense blocks of pairs. Each has `rows` queries and `keys` keys, and starts `rows` after the last.
struct Blocks {
  int64_t first_row, rows, first_key, keys, count = 1;
};

// The mask of some blocks, as a bias to add to the logits: [count * rows, pitch] of 0 and minus infinity.
struct MaskPairs {
  Pairs pairs;
  Blocks blocks;
  WideDivmod pitch, rows;
  char* bias;
  int element_bytes;
  uint64_t minus_infinity;

  MMOPS_HOST_DEVICE void operator()(int64_t element, const Faults&) const {
    const int64_t row = pitch.div(element), key = element - row * pitch.divisor();
    const bool is_seen =
        pairs.holds(blocks.first_row + row, blocks.first_key + rows.div(row) * blocks.rows + key);
    const uint64_t bits = is_seen ? 0 : minus_infinity;
    if (element_bytes == 2) reinterpret_cast<uint16_t*>(bias)[element] = bits;
    if (element_bytes == 4) reinterpret_cast<uint32_t*>(bias)[element] = bits;
    if (element_bytes == 8) reinterpret_cast<uint64_t*>(bias)[element] = bits;
  }
};

// Selects the tokens whose run lies within one tile, and those of them that are the query of some pair. A
// selection has each token's own number, or -1.
struct SelectShortRuns {
  Pairs pairs;  // with one kind of run
  int64_t tile;
  int32_t *members, *queries;

  MMOPS_HOST_DEVICE void operator()(int64_t token, const Faults&) const {
    const Run run = (pairs.near ? pairs.near : pairs.far)[token];
    const bool is_member = run.is_within_a_tile(tile);
    const bool is_query =
        pairs.holds(token, token) || pairs.holds(token, run.begin) || pairs.holds(token, run.end - 1);
    members[token] = is_member ? token : -1;
    queries[token] = is_member && is_query ? token : -1;
  }
};

// Lists the runs that cross from one tile to the next as FlashAttention's sequences, each less its last
// `trim` tokens, and selects the tokens that remain.
//
// Each multiple of `period` has a slot, for the run that crosses it first or else for an empty one. Offsets
// leave no gaps, so two idle sequences follow a slot: queries with no keys, and then keys with no queries.
struct ListLongRuns {
  const Run* runs;
  int64_t tokens, tile, trim;
  int32_t *members, *q_starts, *k_starts;

  // A run that is longer than `trim` crosses a multiple of it.
  MMOPS_HOST_DEVICE int64_t period() const { return max(tile, trim); }
  MMOPS_HOST_DEVICE int64_t slots() const { return (tokens - 1) / period(); }
  int64_t start_count() const { return 3 * slots() - 1; }

  // For i in [0, tokens - trim), of which there are at least as many as slots.
  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults&) const {
    members[i] = runs[i].holds(i + trim) && !runs[i].is_within_a_tile(tile) ? i : -1;
    if (i >= slots()) return;
    const Span span = slot(i);
    q_starts[3 * i] = k_starts[3 * i] = min(span.begin, tokens - trim);
    q_starts[3 * i + 1] = k_starts[3 * i + 1] = min(span.end, tokens - trim);
    if (i > 0) q_starts[3 * i - 1] = q_starts[3 * i];
    if (i + 1 < slots()) k_starts[3 * i + 2] = k_starts[3 * i + 1];
  }

  MMOPS_HOST_DEVICE Span slot(int64_t i) const {
    const int64_t border = (i + 1) * period();
    const Run run = runs[border];
    if (!run.holds(border - 1)) return {border, border};
    const int64_t end = max<int64_t>(run.begin, run.end - trim);
    return {run.begin >= border - period() ? run.begin : end, end};
  }
};

}  // namespace mmops
