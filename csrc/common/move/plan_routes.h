// The routes that follow a plan: dispatch, split and join.
#pragma once

#include "common/base/pairing.h"
#include "common/move/move_rows.h"

namespace mmops {

// packed[slot[t, k]] = tokens[t]. Moves follow the tokens, so a token's K reads are neighbours and only the
// first goes to DRAM. Move i also zeroes packed row i unless some choice fills it: a second launch for that
// would cost more than a small dispatch itself.
struct DispatchRoute : RouteTraits {
  static constexpr bool kClears = true, kScales = true;
  static constexpr int kLookups = 3;

  Rows tokens, packed;
  Indices slot, source;
  FastDivmod choices;

  int64_t moves() const { return max(slot.count, packed.count); }
  Access access() const { return tokens.access() | packed.access(); }

  // Where key i goes, and which key fills packed row i. Either may be -1.
  struct Links {
    int64_t row, filler;
  };

  // A key whose slot is negative is padding, whatever `source` says. Any other must be its row's source.
  MMOPS_HOST_DEVICE Links links(int64_t i, const Faults& faults) const {
    const Index loaded[] = {slot.load(i), source.load(i)};
    const int64_t row = loaded[0], key = loaded[1];
    const Index back[] = {source.load(within(row, slot.count) ? row : i),
                          slot.load(within(key, slot.count) ? key : i)};
    const bool is_filled = key >= 0 && faults.check(FaultKind::kSource, key, slot.count) && back[1] == i;
    const bool is_packed = row >= 0 && faults.check(FaultKind::kSlot, row, packed.count);
    if (is_packed && (row >= slot.count || back[0] != i)) faults.report(FaultKind::kPairing, i, row);
    return {is_packed ? row : -1, is_filled ? key : -1};
  }

  MMOPS_HOST_DEVICE Move operator()(int64_t i, const Faults& faults) const {
    if (i >= slot.count) return {{}, {}, packed[i]};
    const auto [row, filler] = links(i, faults);
    Move move;
    if (row >= 0) move = {tokens[choices.div(i)], packed[row]};
    if (i < packed.count && filler < 0) move.clear = packed[i];
    return move;
  }
};

// Consecutive groups' tensors, by value, so that a captured graph needs no upload. They share a row layout.
struct Parts {
  static constexpr int kCapacity = 128;

  struct Part {
    char* data;
    int64_t pitch;
    int64_t end;  // the rows in this part and those before it
  };

  int64_t first_group = 0;
  int count = 0;
  Access access;
  Axes inner;
  Part parts[kCapacity];

  // False if the table is full or `rows` is laid out differently.
  bool append(const Rows& rows) {
    if (count == kCapacity || (count > 0 && !(rows.inner == inner))) return false;
    inner = rows.inner;
    access = access | rows.access();
    parts[count] = {rows.data, rows.outer.stride[0], begin(count) + rows.count};
    ++count;
    return true;
  }

  MMOPS_HOST_DEVICE int64_t begin(int part) const { return part == 0 ? 0 : parts[part - 1].end; }
  MMOPS_HOST_DEVICE int64_t size(int part) const { return parts[part].end - begin(part); }
  MMOPS_HOST_DEVICE Row row(int part, int64_t i) const {
    const auto [data, pitch, end] = parts[part];
    // The bounds are right only for contiguous rows, and no other accessor reads them.
    return {
        data + i * pitch, &inner, {data, data ? data + (size(part) - 1) * pitch + inner.size[0] : nullptr}};
  }
};

// parts[g][i] = tokens[source[offsets[g] + i]], and zero past the group's count.
struct SplitRoute : RouteTraits {
  Rows tokens;
  Pairing plan;
  Indices offsets;
  Parts parts;

  // A part with no rows has no move of its own, so move g also checks that part g is large enough.
  int64_t moves() const { return max<int64_t>(parts.begin(parts.count), parts.count); }
  Access access() const { return tokens.access() | parts.access; }

  MMOPS_HOST_DEVICE Span group(int part, const Faults& faults) const {
    const int64_t g = parts.first_group + part;
    return checked_span(offsets[g], offsets[g + 1], plan.source.count, faults);
  }

  MMOPS_HOST_DEVICE Move operator()(int64_t i, const Faults& faults) const {
    if (i < parts.count) {
      const int64_t count = group(i, faults).size();
      if (count > parts.size(i)) faults.report(FaultKind::kGroupSize, count, parts.size(i));
    }
    const int part = partition_point(0, parts.count, [&](int64_t p) { return parts.parts[p].end <= i; });
    if (part == parts.count) return {};
    const int64_t rank = i - parts.begin(part);
    const Span span = group(part, faults);
    Move move{{}, parts.row(part, rank)};
    if (rank < span.size()) {
      const int64_t token = plan.source[span.begin + rank];
      if (!faults.check(FaultKind::kSource, token, tokens.count)) return move;
      plan.check_slot(token, span.begin + rank, faults);
      move.from = tokens[token];
    }
    return move;
  }
};

// Puts a table into device memory. Unlike an upload from the host, this is replayed by a CUDA graph.
struct StoreParts {
  static constexpr int kSteps = sizeof(Parts) / sizeof(int64_t);

  Parts table;
  Parts* to;

  MMOPS_HOST_DEVICE void operator()(int64_t i, const Faults&) const {
    struct __attribute__((may_alias)) Bits {
      int64_t bits;
    };
    reinterpret_cast<Bits*>(to)[i] = reinterpret_cast<const Bits*>(&table)[i];
  }
};

// The inverse of SplitRoute. Move g also checks the offsets of group g, since no token may lead to it.
struct JoinRoute : RouteTraits {
  Rows tokens;
  Pairing plan;
  Indices offsets;
  Access parts_access;
  const Parts* more;  // the tables after the first, in device memory
  int64_t more_count;
  Parts parts;

  int64_t moves() const { return max(tokens.count, offsets.count - 1); }
  Access access() const { return tokens.access() | parts_access; }

  MMOPS_HOST_DEVICE Move operator()(int64_t i, const Faults& faults) const {
    const int64_t groups = offsets.count - 1, row = i < tokens.count ? plan.slot[i] : -1;
    if (i < groups) checked_span(offsets[i], offsets[i + 1], tokens.count, faults);
    if (row < 0) return {{}, i < tokens.count ? tokens[i] : Row{}};

    const int64_t group = partition_point(0, groups - 1, [&](int64_t g) { return offsets[g + 1] <= row; });
    const Span span = checked_span(offsets[group], offsets[group + 1], tokens.count, faults);
    if (row < span.begin || row >= span.end) {
      faults.report(FaultKind::kSlot, row, span.end);
      return {{}, tokens[i]};
    }
    plan.check_source(i, row, faults);
    const auto row_in = [&](const Parts& table) {
      const int part = group - table.first_group;
      if (row - span.begin < table.size(part)) return table.row(part, row - span.begin);
      faults.report(FaultKind::kGroupSize, span.size(), table.size(part));
      return Row{};
    };
    if (group < parts.count) return {row_in(parts), tokens[i]};
    const auto ends_before = [&](int64_t t) { return more[t + 1].first_group <= group; };
    return {row_in(more[partition_point(0, more_count - 1, ends_before)]), tokens[i]};
  }
};

}  // namespace mmops
