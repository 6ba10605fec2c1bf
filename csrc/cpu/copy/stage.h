// A tile's staging buffer on the CPU, and the loops that gather target runs from it. See Note [Tiles].
#pragma once

#include <algorithm>
#include <climits>
#include <cstring>
#include <vector>

#include "common/copy/tile_plan.h"
#include "cpu/base/rows.h"

namespace mmops::cpu {

// Where a target run's elements are staged, from its start. Most runs are made of turns: a turn takes one
// element from each of some evenly spaced places, and the next turn the elements after those.
struct RunPattern {
  std::vector<uint32_t> positions;
  int64_t turn = 0;     // its elements, or 0 if the run is not made of turns
  int64_t spacing = 0;  // within a turn
  bool shares_vecs;     // whether the elements of a staged vector go to turns that follow one another

  explicit RunPattern(const TilePlan& plan) {
    const int bytes = plan.element_bytes, last_of_vec = kVecBytes / bytes - 1;
    for (int i = 0; i < plan.position_count; ++i) positions.push_back(plan.positions[i].staged);
    if (positions.size() > 1) {
      spacing = positions[1];
      turn = std::find(positions.begin() + 2, positions.end(), bytes) - positions.begin();
    }
    for (int i = 0; turn > 0 && i < plan.position_count; ++i)
      if (positions[i] != i % turn * spacing + i / turn * bytes) turn = 0;
    shares_vecs = !is_one_turn() || (plan.target.count > last_of_vec &&
                                     plan.target.starts[last_of_vec].staged == last_of_vec * bytes);
  }

  bool is_one_turn() const { return turn == int64_t(positions.size()); }
};

template <int kBytes>
using Narrow = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;

// Writes `range` of a target run. Narrow elements share a store.
template <int kBytes, class Position>
void gather(char* target, const char* staged, ByteRange range, Position position) {
  int64_t next = range.begin / kBytes;
  const int64_t end = range.end / kBytes;
  if constexpr (kBytes <= 2 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) {
    constexpr int kPerStore = sizeof(uint64_t) / kBytes;
    for (; next + kPerStore <= end; next += kPerStore) {
      uint64_t vec = 0;
      for (int i = 0; i < kPerStore; ++i) {
        Narrow<kBytes> element;
        std::memcpy(&element, staged + position(next + i), kBytes);
        vec |= uint64_t(element) << i * kBytes * CHAR_BIT;
      }
      std::memcpy(target + next * kBytes, &vec, sizeof(vec));
    }
  }
#pragma GCC unroll 4
  for (; next < end; ++next) std::memcpy(target + next * kBytes, staged + position(next), kBytes);
}

// The same for elements a few apart, such as one channel of some pixels, which vector shuffles can gather.
template <int kBytes, int kApart>
MMOPS_VECTORIZED void gather_near(char* __restrict target, const char* __restrict staged, ByteRange range) {
  for (int64_t i = range.begin / kBytes; i < range.end / kBytes; ++i)
    std::memcpy(target + i * kBytes, staged + i * kApart * kBytes, kBytes);
}

// The reverse: interleaves kRuns staged runs that lie `pitch` apart.
template <int kBytes, int kRuns>
MMOPS_VECTORIZED void zip(char* __restrict target, const char* __restrict staged, int64_t pitch,
                          ByteRange range) {
  const auto position = [=](int64_t i) { return i % kRuns * pitch + i / kRuns * kBytes; };
  const int64_t first = ceil_div(range.begin, kRuns * kBytes), last = range.end / (kRuns * kBytes);
  if (first >= last) return gather<kBytes>(target, staged, range, position);
  gather<kBytes>(target, staged, {range.begin, int(first * kRuns * kBytes)}, position);
  for (int64_t turn = first; turn < last; ++turn)
    for (int run = 0; run < kRuns; ++run)
      std::memcpy(target + (turn * kRuns + run) * kBytes, staged + run * pitch + turn * kBytes, kBytes);
  gather<kBytes>(target, staged, {int(last * kRuns * kBytes), range.end}, position);
}

// Gathers the turns that start in one staged vector, each into a row of `pitch` bytes. Perfect shuffles
// transpose a square of elements, and the compiler makes vector instructions of them.
template <int kBytes>
void gather_squares(char* __restrict rows, int64_t pitch, const char* __restrict staged, int64_t spacing) {
  constexpr int kSide = kVecBytes / kBytes, kHalf = kSide * kSide / 2;
  for (int64_t byte = 0; byte < pitch; byte += kVecBytes, staged += kSide * spacing) {
    Narrow<kBytes> square[2 * kHalf], shuffled[2 * kHalf];
    for (int i = 0; i < kSide; ++i) std::memcpy(square + i * kSide, staged + i * spacing, kVecBytes);
#pragma GCC unroll 4
    for (int round = 1; round < kSide; round *= 2) {
      for (int i = 0; i < kHalf; ++i) shuffled[2 * i] = square[i], shuffled[2 * i + 1] = square[kHalf + i];
      std::memcpy(square, shuffled, sizeof(square));
    }
    for (int i = 0; i < kSide; ++i) std::memcpy(rows + i * pitch + byte, square + i * kSide, kVecBytes);
  }
}

template <int kBytes>
class Stage {
 public:
  Stage(const TilePlan& plan, const RunPattern& pattern)
      : pattern_(pattern),
        pitch_(kBytes <= 2 && pattern.shares_vecs && pattern.turn * kBytes >= kVecBytes
                   ? round_up(pattern.turn * kBytes, kVecBytes)
                   : 0),
        // A square may reach past what was staged, for elements that no run takes.
        staged_(plan.staged_bytes + pitch_ / kBytes * pattern.spacing + kVecBytes),
        turns_(kVecBytes / kBytes * pitch_) {}

  void put(int64_t start, const char* source, int bytes) {
    std::memcpy(&staged_[start], source, bytes);
    vec_ = kNoVec;
  }

  // Writes `range` of the target run that is staged from `start`.
  void take(int64_t start, char* target, ByteRange range) {
    const char* staged = &staged_[start];
    const int64_t spacing = pattern_.spacing;
    if constexpr (kBytes <= 2)
      if (pitch_ > 0) return take_from_squares(start, target, range);
    if (pattern_.is_one_turn()) {
      if (spacing == 2 * kBytes) return gather_near<kBytes, 2>(target, staged, range);
      if (spacing == 3 * kBytes) return gather_near<kBytes, 3>(target, staged, range);
      return gather<kBytes>(target, staged, range, [=](int64_t i) { return i * spacing; });
    }
    if (pattern_.turn == 2) return zip<kBytes, 2>(target, staged, spacing, range);
    if (pattern_.turn == 3) return zip<kBytes, 3>(target, staged, spacing, range);
    gather<kBytes>(target, staged, range,
                   [table = pattern_.positions.data()](int64_t i) { return table[i]; });
  }

 private:
  static constexpr int64_t kNoVec = -kVecBytes;

  void take_from_squares(int64_t start, char* target, ByteRange range) {
    const int turn_bytes = pattern_.turn * kBytes;
    for (int first = 0; first < range.end; first += turn_bytes, start += kBytes) {
      const int begin = std::max(first, range.begin), end = std::min(first + turn_bytes, range.end);
      if (begin >= end) continue;
      if (!within(start - vec_, kVecBytes)) {
        vec_ = start;
        gather_squares<kBytes>(turns_.data(), pitch_, &staged_[vec_], pattern_.spacing);
      }
      std::memcpy(target + begin, &turns_[(start - vec_) / kBytes * pitch_ + begin - first], end - begin);
    }
  }

  const RunPattern& pattern_;
  int64_t pitch_;  // of `turns_`, or 0 if squares are no use
  std::vector<char> staged_, turns_;
  int64_t vec_ = kNoVec;  // the staged one whose turns have been gathered
};

}  // namespace mmops::cpu
