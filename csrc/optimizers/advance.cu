// Counts a step for each tensor, and works out the factors that update.cu applies to its elements.
// One thread per tensor. It is a kernel of its own because many blocks share one step count.
#include "optimizers/factors.cuh"

extern "C" __global__ void __launch_bounds__(kThreads) advance(const GRID_CONSTANT Params params) {
  const int tensor = blockIdx.x * kThreads + threadIdx.x;
  if (tensor >= params.count) return;
  if (params.found_inf && *params.found_inf != 0.0f) return;

  // Count the step, unless the host does. A formula's second pass adds nothing.
  float step = params.host_step;
  if (float* counter = params.steps[tensor]) *counter = step = *counter + params.increment;

  const float lr = params.lr ? *params.lr : params.host_lr;
  const float scale = params.grad_scale ? *params.grad_scale : params.host_grad_scale;
  const float* sums = params.sums ? params.sums + 2 * tensor : nullptr;
  const TensorFactors factors = {
      {1.0f / scale, factors_of<Formula>(options_in(params), lr, step, sums)}};
  store(params.factors + 4 * tensor, factors.floats);
}
