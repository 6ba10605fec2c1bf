// Handing out the numbers of tiles to clusters that stay on their SMs, in the order in which they ask.
//
// Tiles that share an operand have neighbouring numbers, and find it in L2 only if they run at about the same
// time. Taken in fixed turns they would not: a group's last tile is short, so the clusters drift apart. On
// ERNIE's experts that reads two to three times the bytes from DRAM.
#pragma once

#include "cuda/primitives/hopper.cuh"

namespace mmops::cuda::experts {

// In each block's shared memory. Numbers only grow, so an entry is new if it is above the last one read. A
// thread that draws is never more tiles ahead of a reader than there are stages, so no entry is overwritten
// unread.
struct TicketBoard {
  static constexpr int kEntries = 16;

  int numbers[kEntries];
};

// Every warp of a cluster has one, and is given the same numbers. Without a counter, clusters take turns.
class Tickets {
 public:
  __device__ Tickets(int* counter, TicketBoard& board, int cluster_size)
      : counter_(counter), board_(board), cluster_size_(cluster_size), number_(blockIdx.x / cluster_size) {}

  __device__ int number() const { return number_; }

  // In the warps that load, some time before `advance`. One thread of the cluster then asks for the next
  // number.
  __device__ void draw() {
    if (counter_ && is_drawer()) drawn_ = atomicAdd(counter_, 1);
  }

  template <bool kHasDrawn>
  __device__ void advance() {
    const int clusters = gridDim.x / cluster_size_;
    if (!counter_) return void(number_ += clusters);
    int* entry = &board_.numbers[taken_++ % TicketBoard::kEntries];
    if (kHasDrawn && is_drawer())
      for (int block = 0; block < cluster_size_; ++block) hopper::raise_in(block, entry, clusters + drawn_);
    const auto posted = [&] {
      return __shfl_sync(kFullWarp, threadIdx.x % kWarpSize == 0 ? atomicOr(entry, 0) : 0, 0);
    };
    for (const int last = number_; (number_ = posted()) <= last;) __nanosleep(20);
  }

 private:
  __device__ bool is_drawer() const { return threadIdx.x == 0 && (blockIdx.x & (cluster_size_ - 1)) == 0; }

  int* counter_;
  TicketBoard& board_;
  int cluster_size_, number_, drawn_;
  unsigned taken_ = 0;
};

}  // namespace mmops::cuda::experts
