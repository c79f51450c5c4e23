// Counts a step for each tensor, and works out the factors that adam.cu applies to its elements.
// One thread per tensor. It is a kernel of its own because many blocks share one step count.
#include "common/vector.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) advance(const GRID_CONSTANT Params params) {
  const int tensor = blockIdx.x * kThreads + threadIdx.x;
  if (tensor >= params.count) return;
  if (params.found_inf && *params.found_inf != 0.0f) return;

  // Count the step, unless the host does.
  float step = params.host_step;
  if (float* counter = params.steps[tensor]) *counter = step = *counter + 1.0f;

  // 1 - beta^step, in a form that keeps its digits when beta is close to 1.
  const float correction1 = -expm1f(step * params.log_beta1);
  const float root_correction2 = sqrtf(-expm1f(step * params.log_beta2));

  // The 2019 formula folds both corrections into the rate, so they also act on eps and the decay.
  const float lr = params.lr ? *params.lr : params.host_lr;
  const float rate = lr / correction1 * (params.folds_corrections ? root_correction2 : 1.0f);
  const float factors[4] = {
      rate,
      params.folds_corrections ? 1.0f : 1.0f / root_correction2,
      (params.folds_corrections ? rate : lr) * params.decoupled_decay,
      1.0f / (params.grad_scale ? *params.grad_scale : params.host_grad_scale),
  };
  store(params.factors + 4 * tensor, factors);
}
