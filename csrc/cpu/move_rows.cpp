#include "cpu/engines.h"
#include "cpu/rows.h"

namespace mmops::cpu {
namespace {

// Longer rows are shared among threads.
constexpr int64_t kPieceBytes = 1 << 20;

// Moves are resolved a batch at a time, so that their lookups overlap and do not wait for the stores.
constexpr int kBatch = 32;

// Single indices and weights are not worth a call. In place, rows may overlap unnoticed.
void copy_bytes(char* to, const char* from, int64_t bytes, const char* next) {
  if (bytes == 4)
    std::memmove(to, from, 4);
  else if (bytes == 8)
    std::memmove(to, from, 8);
  else
    copy_lines(to, from, bytes, next);
}

// `next` is the row that will be written after this one, if that is known.
void carry(const Move& move, int64_t begin, int64_t end, bool is_contiguous, Row next = {}) {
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
        carry(route(i / pieces, faults), begin, std::min(begin + kPieceBytes, row_bytes), is_contiguous);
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
          carry(moves[i], 0, row_bytes, is_contiguous, i + 1 < count ? moves[i + 1].to : Row{});
    }
  });
}

template <class T>
MMOPS_VECTORIZED void scale_row(const T* from, Accumulator<T> weight, T* to, int64_t columns) {
  for (int64_t c = 0; c < columns; ++c) to[c] = T(multiply(weight, Accumulator<T>(from[c])));
}

template <class T, class Route>
void scale(const Route& route, const Cargo& cargo, const Faults& faults) {
  at::parallel_for(0, route.moves(), grain_of(cargo.row_bytes), [&](int64_t first, int64_t last) {
    DenseRow<T> from(cargo.row_bytes), to(cargo.row_bytes);
    for (int64_t i = first; i < last; ++i) {
      const Move move = route(i, faults);
      if (move.clear) copy_row({}, move.clear, 0, cargo.row_bytes);
      if (move.to && !move.from) copy_row({}, move.to, 0, cargo.row_bytes);
      if (move.to && move.from)
        to.write(move.to, [&](T* row) {
          scale_row(from.read(move.from), cargo.weights.get<T>(i), row, cargo.row_bytes / sizeof(T));
        });
    }
  });
}

}  // namespace

void move_rows(const Route& any_route, const Cargo& cargo, const Faults& faults) {
  std::visit(
      [&](const auto& route) {
        using Route = std::decay_t<decltype(route)>;
        if constexpr (Route::kInPlace) copy(route, /*row_bytes=*/0, faults);  // a dry run, for the faults
        if constexpr (Route::kScales)
          if (cargo.weights)
            return visit_dtype(cargo.dtype, [&](auto type) {
              using T = typename decltype(type)::type;
              if constexpr (!std::is_integral_v<T>) scale<T>(route, cargo, faults);  // only derivatives scale
            });
        copy(route, cargo.row_bytes, faults);
      },
      any_route);
}

}  // namespace mmops::cpu
