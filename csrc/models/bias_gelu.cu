// gelu(input + bias), its gradient, or both, at one vector a thread. `grad_input` may be `grad`.
#include "common/vector.cuh"
#include "models/gelu.h"

template <bool kTanh, bool kGrad>
__forceinline__ void activate(const Params& params, i64 offset, int column) {
  const auto input = load<kVector>(params.input + offset);
  Packed<Element, kVector> bias = {}, grad = {};
  if (params.bias) bias = load<kVector>(params.bias + column);
  if constexpr (kGrad) grad = load<kVector>(params.grad + offset);

  float output[kVector], grad_input[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float x = input[i] + bias[i];
    const Gelu gelu = kTanh ? tanh_gelu(x) : erf_gelu(x);
    output[i] = gelu.value(), grad_input[i] = grad[i] * gelu.slope();
  }
  if (params.output) store(params.output + offset, output);
  if constexpr (kGrad) store(params.grad_input + offset, grad_input);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    bias_gelu(const GRID_CONSTANT Params params) {
  const u32 row = blockIdx.x / params.row_blocks;
  const int column = (blockIdx.x % params.row_blocks * kThreads + threadIdx.x) * kVector;
  if (column >= params.width) return;
  const i64 at = i64(row) * params.width + column;
  if (params.grad) {
    params.tanh ? activate<true, true>(params, at, column)
                : activate<false, true>(params, at, column);
  } else {
    params.tanh ? activate<true, false>(params, at, column)
                : activate<false, false>(params, at, column);
  }
}
