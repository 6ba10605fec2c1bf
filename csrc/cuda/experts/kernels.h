// The three kernels of a grouped product, and what chooses among them. Measured on an H100.
#pragma once

#include "common/experts/grouped_gemm.h"

namespace mmops::cuda::experts {

// Each is instantiated for the epilogues that it serves, in the source file of its name.
template <class Epilogue>
void run_hopper(const GroupedGemm<Epilogue>& job, const Context& context);
template <class Epilogue>
void run_portable(const GroupedGemm<Epilogue>& job, const Context& context);
template <class Epilogue>
void run_thin(const GroupedGemm<Epilogue>& job, const Context& context);

// Up to this many rows for each group, on average, a product is a read of the weights.
constexpr int kMostThinRows = 3;

template <class Epilogue>
constexpr bool is_thin(const GroupedGemm<Epilogue>& job) {
  return job.a.is_k_major && job.b.is_k_major && job.groups.rows <= int64_t(kMostThinRows) * job.groups.count;
}

// Two blocks in a cluster share their loads of `b`, unless that is gathered or one block can take a whole
// group.
constexpr int kMostUnclusteredRows = 96;

template <class Epilogue>
constexpr int cluster_size(const GroupedGemm<Epilogue>& job) {
  const bool has_short_groups = job.groups.rows <= int64_t(kMostUnclusteredRows) * job.groups.count;
  return job.b.is_gathered || (has_short_groups && !job.is_outer()) ? 1 : 2;
}

// Only where a group has several tiles of rows is there reuse to lose. An outer product's tiles are all alike
// within a group. See tickets.cuh.
template <class Epilogue>
bool draws_tickets(const GroupedGemm<Epilogue>& job) {
  return !job.is_outer() && cluster_size(job) > 1;
}

// Tiles go down this many rows of tiles before they go across, so that those in flight share their operands.
constexpr int kBandTiles = 8;

}  // namespace mmops::cuda::experts
