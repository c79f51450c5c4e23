// The SIMD kernel of FusedAdam.
#pragma once

#include "common/simd/team.h"
#include "common/simd/tiles.h"

namespace halfstep::optimizers {

// Counts a step and updates each weight. The lists are the Columns of _arguments.py, and the
// numbers its Settings.
void adam(Team team, const Arrays& weights, const Arrays& grads, const Arrays& exp_avgs,
          const Arrays& exp_avg_sqs, const Arrays& copies, const Arrays& steps, double lr,
          double beta1, double beta2, double eps, double weight_decay, bool decoupled,
          bool bias_correction, double grad_scale, Array found_inf, bool refresh, i64 step,
          bool folds_corrections, bool eps_inside_root);

}  // namespace halfstep::optimizers
