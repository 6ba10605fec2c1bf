// The row mover: copies rows between tensors, as a route directs.
//
// A route numbers its moves and says, for each, which row goes where:
//
//   int64_t moves() const;
//   Move operator()(int64_t move, const Faults&) const;   // checks every index that it reads
//   Access access() const;                                // of all the rows that it can return
//
// The same route runs on the CPU and on CUDA, so an op's meaning and its faults are written once.
#pragma once

#include "common/base/context.h"
#include "common/base/operands.h"

namespace mmops {

struct Move {
  Row from;   // none: write zeros
  Row to;     // none: write nothing
  Row clear;  // a further row to zero, for routes that set kClears
};

// Routes derive from this, and override what they need.
struct RouteTraits {
  static constexpr bool kInPlace = false;  // writes to an argument, so the CPU checks before it moves
  static constexpr int kLookups = 2;       // about how many trips to memory it takes to resolve a move
  // Whether it writes rows in arbitrary order. If so it defines `const Rows* prefetched() const`, which
  // returns `rows` if move i always reads rows[i], so that it can be prefetched; otherwise null.
  static constexpr bool kScatters = false;
  static constexpr bool kClears = false;  // may set `Move::clear`
  static constexpr bool kScales = false;  // may be run with weights
};

// to[i] = from[index[i]], or zero for a negative index and past the last one.
struct GatherRoute : RouteTraits {
  static constexpr bool kScales = true;

  Rows from, to;
  Indices index;
  FaultKind fault;

  int64_t moves() const { return to.count; }
  Access access() const { return from.access() | to.access(); }

  MMOPS_HOST_DEVICE Move operator()(int64_t i, const Faults& faults) const {
    const int64_t row = i < index.count ? index[i] : -1;
    return {row >= 0 && faults.check(fault, row, from.count) ? from[row] : Row{}, to[i]};
  }
};

// With weights, move i is multiplied by weight i, as elements of `dtype`.
struct MoveParams {
  int64_t row_bytes;
  Weights weights;
  Dtype dtype;
};

template <class Route>
struct MoveRows {
  const Route& route;
  MoveParams params;
};

namespace cpu {
template <class Route>
void run(const MoveRows<Route>& job, const Context& context);
}
namespace cuda {
template <class Route>
void run(const MoveRows<Route>& job, const Context& context);
}

}  // namespace mmops
