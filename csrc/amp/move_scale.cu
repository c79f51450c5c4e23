// Moves the loss scale and its counters after a step, and leaves a copy of the scale. One thread.
#include "amp/scalars.h"

extern "C" __global__ void __launch_bounds__(kThreads)
    move_scale(const GRID_CONSTANT Params params) {
  const halfstep::amp::ScaleRules rules = {params.growth_factor,   params.backoff_factor,
                                           params.growth_interval, params.min_scale,
                                           params.max_scale,       params.is_static != 0};
  *params.copy = *params.scale = halfstep::amp::next_scale(
      *params.scale, *params.skipped, rules, *params.good_steps, *params.stalled_steps);
}
