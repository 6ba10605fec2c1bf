// The row mover on the CPU.
#pragma once

#include "common/move/plan_routes.h"
#include "cpu/base/rows.h"

namespace mmops::cpu {
namespace move_rows {

// Longer rows are shared among threads.
constexpr int64_t kPieceBytes = 1 << 20;

// Moves are resolved a batch at a time, so that their lookups overlap and do not wait for the stores.
constexpr int kBatch = 32;

// Rows of 4 or 8 bytes are copied inline, with memmove because an in-place op's rows may overlap.
inline void copy_bytes(char* to, const char* from, int64_t bytes, const char* next) {
  if (bytes == 4)
    std::memmove(to, from, 4);
  else if (bytes == 8)
    std::memmove(to, from, 8);
  else
    copy_lines(to, from, bytes, next);
}

// `next` is the row that will be written after this one, if that is known.
inline void copy_part(const Move& move, int64_t begin, int64_t end, bool is_contiguous, Row next = {}) {
  if (is_contiguous && move.from && move.to)
    copy_bytes(move.to.data + begin, move.from.data + begin, end - begin,
               (next ? next : move.to).data + begin);
  else if (move.to)
    copy_row(move.from, move.to, begin, end);
  if (move.clear) copy_row({}, move.clear, begin, end);
}

template <class Route>
void copy(const Route& route, int64_t row_bytes, const Faults& faults) {
  const bool is_contiguous = route.access().contiguous;
  if (const int64_t pieces = ceil_div(row_bytes, kPieceBytes); pieces > 1)
    return at::parallel_for(0, route.moves() * pieces, 1, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        const int64_t begin = i % pieces * kPieceBytes;
        copy_part(route(i / pieces, faults), begin, std::min(begin + kPieceBytes, row_bytes), is_contiguous);
      }
    });
  at::parallel_for(0, route.moves(), grain_of(row_bytes), [&](int64_t first, int64_t last) {
    Move moves[kBatch];
    for (; first < last; first += kBatch) {
      const int count = std::min<int64_t>(last - first, kBatch);
      for (int i = 0; i < count; ++i) {
        moves[i] = route(first + i, faults);
        __builtin_prefetch(moves[i].from.data);
      }
      if (row_bytes > 0)
        for (int i = 0; i < count; ++i)
          copy_part(moves[i], 0, row_bytes, is_contiguous, i + 1 < count ? moves[i + 1].to : Row{});
    }
  });
}

template <class T>
MMOPS_VECTORIZED void scale_row(const T* from, Accumulator<T> weight, T* to, int64_t columns) {
  for (int64_t c = 0; c < columns; ++c) to[c] = T(multiply(weight, Accumulator<T>(from[c])));
}

template <class T, class Route>
void scale(const Route& route, const MoveParams& params, const Faults& faults) {
  at::parallel_for(0, route.moves(), grain_of(params.row_bytes), [&](int64_t first, int64_t last) {
    DenseRow<T> from(params.row_bytes), to(params.row_bytes);
    for (int64_t i = first; i < last; ++i) {
      const Move move = route(i, faults);
      if (move.clear) copy_row({}, move.clear, 0, params.row_bytes);
      if (move.to && !move.from) copy_row({}, move.to, 0, params.row_bytes);
      if (move.to && move.from)
        to.write(move.to, [&](T* row) {
          scale_row(from.read(move.from), params.weights.get<T>(i), row, params.row_bytes / sizeof(T));
        });
    }
  });
}

// A dispatch in the order of its packed rows, for tokens that stay cached. In the tokens' order the threads
// write neighbouring rows, which takes up to 1.6 times as long on two cores of an AMD EPYC.
struct ByPackedRow {
  static constexpr int64_t kMaxTokenBytes = 512 << 10;

  const DispatchRoute& route;

  int64_t moves() const { return route.moves(); }
  Access access() const { return route.access(); }

  Move operator()(int64_t i, const Faults& faults) const {
    if (i >= route.slot.count) return {{}, route.packed[i]};
    const int64_t filler = route.links(i, faults).filler;
    if (i >= route.packed.count) return {};
    return {filler >= 0 ? route.tokens[route.choices.div(filler)] : Row{}, route.packed[i]};
  }
};

}  // namespace move_rows

template <class Route>
void run(const MoveRows<Route>& job, const Context& context) {
  const Route& route = job.route;
  const MoveParams& params = job.params;
  if constexpr (Route::kInPlace)
    move_rows::copy(route, /*row_bytes=*/0, context.faults);  // only finds faults
  if constexpr (Route::kScales)
    if (params.weights)
      return visit_dtype(params.dtype, [&](auto type) {
        using T = typename decltype(type)::type;
        if constexpr (!std::is_integral_v<T>)  // only derivatives scale
          move_rows::scale<T>(route, params, context.faults);
      });
  if constexpr (std::is_same_v<Route, DispatchRoute>)
    if (route.tokens.count * params.row_bytes <= move_rows::ByPackedRow::kMaxTokenBytes)
      return move_rows::copy(move_rows::ByPackedRow{route}, params.row_bytes, context.faults);
  move_rows::copy(route, params.row_bytes, context.faults);
}

}  // namespace mmops::cpu
