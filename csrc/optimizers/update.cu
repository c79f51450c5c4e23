// A formula on many tensors: unscale and clip, update, and write the rounded copy, in one pass.
// With kRefresh the weights are masters, and a copy that was changed from outside overrides them.
#include "common/table.cuh"
#include "common/weight_storage.h"
#include "optimizers/factors.cuh"

// Most of the traffic is fp32, and four floats a thread make each warp's access one dense run.
constexpr int kVector = 4;
constexpr int kVectorsInFlight = 2;
constexpr int kStates = Formula::kStates;

struct Operands {
  Weight* weight;
  const Grad* grad;
  float* states[kStates];
  Copy* copy;
  TensorFactors factors;
};

// Updates elements [begin, end) of the tile; their count is a multiple of N.
template <int N, int kInFlight>
__forceinline__ void update_range(const Params& params, const Operands& tile, int begin, int end) {
  constexpr int kStride = kThreads * N;
#pragma unroll 1
  for (int first = begin + threadIdx.x * N; first < end; first += kInFlight * kStride) {
    // Start every load before the first use. Left undefined, these would take more registers.
    Packed<Weight, N> weights[kInFlight] = {};
    Packed<Grad, N> grads[kInFlight] = {};
    Packed<float, N> states[kInFlight][kStates] = {};
    Packed<Copy, N> copies[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = first + k * kStride;
      if (at >= end) continue;
      weights[k] = load<N>(tile.weight + at);
      grads[k] = load<N>(tile.grad + at);
#pragma unroll
      for (int s = 0; s < kStates; ++s) states[k][s] = load<N>(tile.states[s] + at);
      if constexpr (kRefresh) copies[k] = load<N>(tile.copy + at);
    }

#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = first + k * kStride;
      if (at >= end) continue;

      // Update in fp32.
      float weight[N], new_states[kStates][N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        float old = weights[k][i], state[kStates];
        if constexpr (kRefresh) {
          if (is_edited<Copy>(old, copies[k][i])) old = copies[k][i];
        }
#pragma unroll
        for (int s = 0; s < kStates; ++s) state[s] = states[k][s][i];
        const auto& [inverse_scale, factors] = tile.factors.named;
        weight[i] =
            Formula::update(old, grads[k][i] * inverse_scale, state, options_in(params), factors);
#pragma unroll
        for (int s = 0; s < kStates; ++s) new_states[s][i] = state[s];
      }

      // Write back.
      store(tile.weight + at, weight);
#pragma unroll
      for (int s = 0; s < kStates; ++s) store(tile.states[s] + at, new_states[s]);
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
    update(const GRID_CONSTANT Params params) {
  if (params.found_inf && *params.found_inf != 0.0f) return;

  // Find this block's elements, and their tensor's factors.
  const auto [tensor, start, size] = find_tile<kTile>(params.sizes, params.first_blocks);
  const auto factors = load<4>(params.factors + 4 * (params.first_tensor + tensor));
  Operands tile = {params.weights[tensor] + start, params.grads[tensor] + start};
  tile.copy = kHasCopy ? params.copies[tensor] + start : nullptr;
  bool aligned = are_aligned<kVector>(tile.weight, tile.grad, tile.copy);
  constexpr int kCapacity = sizeof(params.sizes) / sizeof(params.sizes[0]);
#pragma unroll
  for (int s = 0; s < kStates; ++s) {
    tile.states[s] = params.states[s * kCapacity + tensor] + start;
    aligned &= are_aligned<kVector>(tile.states[s]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) tile.factors.floats[i] = factors[i];

  // Whole vectors where the addresses allow it, then the rest one element at a time.
  const int vectors_end = aligned ? size / kVector * kVector : 0;
  update_range<kVector, kVectorsInFlight>(params, tile, 0, vectors_end);
  update_range<1, 4>(params, tile, vectors_end, size);
}
