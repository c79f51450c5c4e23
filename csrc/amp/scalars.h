// A step's arithmetic on single numbers, for the CUDA and the SIMD kernels. Its twin in Python is
// in _torch.py.
#pragma once

namespace halfstep::amp {

// This test needs no library: inf - inf is NaN.
inline bool is_number(float value) { return value - value == 0.0f; }

// Takes the norm of all gradients, and returns whether the step is skipped. `earlier_norm` and
// `scale` may be null, and a negative `max_norm` turns clipping off.
inline bool decide_step(float norm, const float* earlier_norm, const float* scale, float max_norm,
                        float* total, float* found_inf, float* divisor) {
  if (earlier_norm && !is_number(*earlier_norm)) norm = *earlier_norm;
  const float excess = max_norm >= 0.0f ? (norm + 1e-6f) / max_norm : 1.0f;
  *total = norm;
  *found_inf = !is_number(norm);
  *divisor = (excess < 1.0f ? 1.0f : excess) * (scale ? *scale : 1.0f);
  return !is_number(norm);
}

struct ScaleRules {
  double growth_factor, backoff_factor;
  int growth_interval;
  float min_scale, max_scale;
  bool is_static;
};

// Backs off or grows after a step, and returns the new scale.
inline float next_scale(float scale, bool skipped, const ScaleRules& rules, int& good_steps,
                        int& stalled_steps) {
  stalled_steps = skipped ? stalled_steps + (scale <= rules.min_scale) : 0;
  if (rules.is_static) return scale;
  if (skipped) {
    scale *= rules.backoff_factor;
    good_steps = 0;
  } else if (++good_steps == rules.growth_interval) {
    if (const float grown = scale * rules.growth_factor; is_number(grown)) scale = grown;
    good_steps = 0;
  }
  if (scale < rules.min_scale) return rules.min_scale;
  return scale > rules.max_scale ? rules.max_scale : scale;
}

}  // namespace halfstep::amp
