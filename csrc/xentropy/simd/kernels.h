// The SIMD kernels of cross-entropy. Rows of logits are row_stride elements apart; the other arrays
// are contiguous, and their floats are fp32. Ignored rows are never read, so NaN in them cannot
// leak.
#pragma once

#include "common/simd/team.h"

namespace halfstep::xentropy {

// Each row's loss and normaliser, laid out as _backends.py says. Like backward, it does nothing and
// returns false if a target is out of range.
bool forward(Team team, Array logits, Array target, Array weight, Array losses, Array normalisers,
             i64 classes, i64 row_stride, i64 ignore_index, double smoothing);

// The sum or mean of the losses that forward gave for these targets, and the share each has in it.
void total(Team team, Array losses, Array target, Array weight, Array loss, Array share,
           i64 ignore_index, bool mean);

bool backward(Team team, Array logits, Array target, Array weight, Array normalisers,
              Array upstream, Array share, Array grad_logits, i64 classes, i64 row_stride,
              i64 ignore_index, double smoothing, i64 upstream_stride);

}  // namespace halfstep::xentropy
