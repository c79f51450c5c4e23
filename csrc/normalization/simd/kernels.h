// The SIMD kernels of the norms: norm(dropout(input) + residual) * weight + bias.
// Arrays are contiguous. Their rows are shared out in `parts` runs, one to a thread.
#pragma once

#include "common/simd/team.h"

namespace halfstep::normalization {

// stats receives the rows' means, then their reciprocal deviations.
void forward(Team team, Array input, Array residual, Array weight, Array bias, Array seed,
             Array output, Array stats, i64 width, i64 parts, float eps, int keep_threshold,
             float keep_scale, bool centered);

// Each partial is parts by width, and receives each part's sums down the columns.
void backward(Team team, Array input, Array residual, Array weight, Array seed, Array stats,
              Array grad_output, Array grad_input, Array grad_residual, Array weight_partial,
              Array bias_partial, i64 width, i64 parts, int keep_threshold, float keep_scale,
              bool centered);

// Adds up the rows of a partial, in order.
void weight_grad(Team team, Array partial, Array grad);

}  // namespace halfstep::normalization
