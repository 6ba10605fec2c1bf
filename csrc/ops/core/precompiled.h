// The PyTorch headers that most sources under ops/ need. setup.py precompiles this, which saves a third of
// their build time. For that it must be a source's first include, and hold nothing of ours.
#ifndef MMOPS_PRECOMPILED_H
#define MMOPS_PRECOMPILED_H

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#endif
