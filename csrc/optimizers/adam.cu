// Adam on many tensors: unscale and clip, update, and write the rounded copy, in one pass.
// With kRefresh the weights are masters, and a copy that was changed from outside overrides them.
#include "common/table.cuh"
#include "common/vector.cuh"

// Most of the traffic is fp32, and four floats a thread make each warp's access one dense run.
constexpr int kVector = 4;
constexpr int kVectorsInFlight = 2;

struct Operands {
  Weight* weight;
  const Grad* grad;
  float* exp_avg;
  float* exp_avg_sq;
  Copy* copy;
  float rate, inverse_root_correction, decay, inverse_scale;  // from advance.cu
};

// Updates elements [begin, end) of the tile; their count is a multiple of N.
template <int N, int kInFlight>
__forceinline__ void update(const Params& params, const Operands& tile, int begin, int end) {
  constexpr int kStride = kThreads * N;
#pragma unroll 1
  for (int first = begin + threadIdx.x * N; first < end; first += kInFlight * kStride) {
    // Start every load before the first use. Left undefined, these would take more registers.
    Packed<Weight, N> weights[kInFlight] = {};
    Packed<Grad, N> grads[kInFlight] = {};
    Packed<float, N> exp_avgs[kInFlight] = {}, exp_avg_sqs[kInFlight] = {};
    Packed<Copy, N> copies[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = first + k * kStride;
      if (at >= end) continue;
      weights[k] = load<N>(tile.weight + at);
      grads[k] = load<N>(tile.grad + at);
      exp_avgs[k] = load<N>(tile.exp_avg + at);
      exp_avg_sqs[k] = load<N>(tile.exp_avg_sq + at);
      if constexpr (kRefresh) copies[k] = load<N>(tile.copy + at);
    }

#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = first + k * kStride;
      if (at >= end) continue;

      // Update in fp32.
      float weight[N], exp_avg[N], exp_avg_sq[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        float old = weights[k][i];
        if constexpr (kRefresh) {
          if (widen(round_to<Copy>(old)) != copies[k][i]) old = copies[k][i];
        }
        const float decaying = is_finite(old) ? old : 0.0f;  // a mask of -inf must not become NaN
        const float grad = grads[k][i] * tile.inverse_scale + params.l2_decay * decaying;
        exp_avg[i] = exp_avgs[k][i] + params.one_minus_beta1 * (grad - exp_avgs[k][i]);
        exp_avg_sq[i] = params.beta2 * exp_avg_sqs[k][i] + params.one_minus_beta2 * grad * grad;
        const float root = sqrtf(exp_avg_sq[i] + params.inner_eps);
        const float direction = exp_avg[i] / (root * tile.inverse_root_correction + params.eps);
        weight[i] = old - (tile.rate * direction + tile.decay * decaying);
      }

      // Write back.
      store(tile.weight + at, weight);
      store(tile.exp_avg + at, exp_avg);
      store(tile.exp_avg_sq + at, exp_avg_sq);
      if constexpr (kHasCopy) store(tile.copy + at, weight);
    }
  }
}

// Left alone, the compiler spills on sm_70 to stay within 64 registers. Elsewhere it does not
// spill, and a bound would cost occupancy.
#if __CUDA_ARCH__ == 700
constexpr int kLeastBlocks = 768 / kThreads;
#else
constexpr int kLeastBlocks = 0;
#endif

extern "C" __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    adam(const GRID_CONSTANT Params params) {
  if (params.found_inf && *params.found_inf != 0.0f) return;

  // Find this block's elements, and their tensor's factors.
  const auto [tensor, start, size] = find_tile<kTile>(params.sizes, params.first_blocks);
  const auto factors = load<4>(params.factors + 4 * (params.first_tensor + tensor));
  const Operands tile = {
      params.weights[tensor] + start,
      params.grads[tensor] + start,
      params.exp_avgs[tensor] + start,
      params.exp_avg_sqs[tensor] + start,
      kHasCopy ? params.copies[tensor] + start : nullptr,
      factors[0],
      factors[1],
      factors[2],
      factors[3],
  };

  // Whole vectors where the addresses allow it, then the rest one element at a time.
  const bool aligned =
      are_aligned<kVector>(tile.weight, tile.grad, tile.exp_avg, tile.exp_avg_sq, tile.copy);
  const int vectors_end = aligned ? size / kVector * kVector : 0;
  update<kVector, kVectorsInFlight>(params, tile, 0, vectors_end);
  update<1, 4>(params, tile, vectors_end, size);
}
