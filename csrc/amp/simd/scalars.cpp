// The twins of decide.cu and move_scale.cu. Each saves a handful of torch's ops on scalars.
#include "amp/scalars.h"

#include <cmath>

#include "common/simd/kernel.h"

namespace halfstep::amp {

// Returns whether the step is skipped.
bool decide(Team, Array norms, Array earlier_norm, Array scale, float max_norm, Array total,
            Array found_inf, Array divisor) {
  double squares = 0;
  for (i64 tensor = 0; tensor < norms.size; ++tensor) {
    const double norm = norms.as<float>()[tensor];
    squares += norm * norm;
  }
  return decide_step(std::sqrt(squares), earlier_norm.as<float>(), scale.as<float>(), max_norm,
                     total.as<float>(), found_inf.as<float>(), divisor.as<float>());
}
HALFSTEP_KERNEL(amp, decide);

// The counters hold int32.
void move_scale(Team, Array scale, Array good_steps, Array stalled_steps, Array copy, bool skipped,
                double growth_factor, double backoff_factor, int growth_interval, float min_scale,
                float max_scale, bool is_static) {
  const ScaleRules rules = {growth_factor, backoff_factor, growth_interval,
                            min_scale,     max_scale,      is_static};
  *copy.as<float>() = *scale.as<float>() = next_scale(
      *scale.as<float>(), skipped, rules, *good_steps.as<int>(), *stalled_steps.as<int>());
}
HALFSTEP_KERNEL(amp, move_scale);

}  // namespace halfstep::amp
