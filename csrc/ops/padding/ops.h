// Dropping a batch's padding and putting it back, as the dispatcher offers them.
#pragma once

#include "ops/core/registry.h"

namespace mmops::ops {

inline const Call<std::tuple<Tensor, Tensor>(In x, In mask, SymInt size)> unpad{"unpad"};
inline const Call<Tensor(In rows, In mask)> repad{"repad"};

}  // namespace mmops::ops
