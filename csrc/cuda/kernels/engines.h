// The kernels' entry points. They know nothing of PyTorch: parameters and a stream in, an error code out.
#pragma once

#include <cuda_runtime_api.h>

#include "common/interleave.h"
#include "common/jobs.h"
#include "common/strided_copy.h"

namespace mmops::cuda {

struct Context {
  cudaStream_t stream;
  Faults faults;
};

cudaError_t move_rows(const Route& route, const Cargo& cargo, const Context& context);

size_t sort_pass_scratch_bytes(const SortPass& pass);
cudaError_t sort_pass(const SortPass& pass, void* scratch, const Context& context);

size_t reduce_rows_scratch_bytes(const Segmentation& segmentation, const Reduction& reduction);
cudaError_t reduce_rows(const Segmentation& segmentation, const Reduction& reduction, void* scratch,
                        const Context& context);

cudaError_t dot_rows(const RowDots& dots, const Context& context);

cudaError_t scatter_add(const ScatterAdd& job, const Context& context);

cudaError_t for_each(const Step& step, int64_t count, const Context& context);

cudaError_t copy_strided(const StridedCopy& copy, cudaStream_t stream);
cudaError_t interleave(const Interleave& job, cudaStream_t stream);

// The current device's half of the fault mailbox. See Note [Fault mailbox].
cudaError_t find_mailbox_claim(MailboxClaim** claim);

}  // namespace mmops::cuda
