// The CPU's engines. A fault throws, and an engine that writes to an argument looks for faults first.
#pragma once

#include "common/interleave.h"
#include "common/jobs.h"
#include "common/strided_copy.h"

namespace mmops::cpu {

void move_rows(const Route& route, const Cargo& cargo, const Faults& faults);
void sort_pass(const SortPass& pass, const Faults& faults);
void reduce_rows(const Segmentation& segmentation, const Reduction& reduction, const Faults& faults);
void scatter_add(const ScatterAdd& job, const Faults& faults);
void for_each(const Step& step, int64_t count, const Faults& faults);
void dot_rows(const RowDots& dots, const Faults& faults);
void copy_strided(const StridedCopy& copy);
void interleave(const Interleave& job);

}  // namespace mmops::cpu
