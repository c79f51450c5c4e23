// A formula on many tensors: unscale and clip, update, and write the rounded copy, in one pass.
// With kRefresh the weights are masters, and a copy that was changed from outside overrides them.
// With kMeasures this is the first of two passes: it writes the state, and two sums for each tile.
#include "common/reduce.cuh"
#include "common/table.cuh"
#include "common/weight_storage.h"
#include "optimizers/factors.cuh"

// Most of the traffic is fp32, and four floats a thread make each warp's access one dense run.
constexpr int kVector = Formula::kStates || sizeof(Weight) == 4 ? 4 : 8;
constexpr int kVectorsInFlight = 2;
constexpr int kStates = Formula::kStates, kSlots = kStateSlots<Formula>;
constexpr bool kAdvancesState = kMeasures || !kTakesTwoPasses<Formula>;

struct Operands {
  Weight* weight;
  const Grad* grad;
  float* states[kSlots];
  Copy* copy;
  TensorFactors factors;
};

// Returns the new weight, or adds to the sums.
template <class F>
__forceinline__ float apply(float weight, float grad, float (&state)[kSlots], const Params& params,
                            const Operands& tile, float (&sums)[2]) {
  const auto& [inverse_scale, factors] = tile.factors.named;
  if constexpr (kMeasures) {
    float terms[2];
    F::measure(weight, grad * inverse_scale, state, options_in(params), factors, terms);
    sums[0] += terms[0] * terms[0];
    sums[1] += terms[1] * terms[1];
    return weight;
  } else {
    return F::update(weight, grad * inverse_scale, state, options_in(params), factors);
  }
}

// Updates elements [begin, end) of the tile; their count is a multiple of N.
template <int N, int kInFlight>
__forceinline__ void update_range(const Params& params, const Operands& tile, int begin, int end,
                                  float (&sums)[2]) {
  constexpr int kStride = kThreads * N;
#pragma unroll 1
  for (int first = begin + threadIdx.x * N; first < end; first += kInFlight * kStride) {
    // Start every load before the first use. Left undefined, these would take more registers.
    Packed<Weight, N> weights[kInFlight] = {};
    Packed<Grad, N> grads[kInFlight] = {};
    Packed<float, N> states[kInFlight][kSlots] = {};
    Packed<Copy, N> copies[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = first + k * kStride;
      if (at >= end) continue;
      weights[k] = load<N>(tile.weight + at);
      if constexpr (kAdvancesState) grads[k] = load<N>(tile.grad + at);
#pragma unroll
      for (int s = 0; s < kStates; ++s) states[k][s] = load<N>(tile.states[s] + at);
      if constexpr (kRefresh) copies[k] = load<N>(tile.copy + at);
    }

#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = first + k * kStride;
      if (at >= end) continue;

      // Update in fp32.
      float weight[N], new_states[kSlots][N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        float old = weights[k][i], state[kSlots];
        if constexpr (kRefresh) {
          if (is_edited<Copy>(old, copies[k][i])) old = copies[k][i];
        }
#pragma unroll
        for (int s = 0; s < kStates; ++s) state[s] = states[k][s][i];
        weight[i] = apply<Formula>(old, grads[k][i], state, params, tile, sums);
#pragma unroll
        for (int s = 0; s < kStates; ++s) new_states[s][i] = state[s];
      }

      // Write back.
      if constexpr (!kMeasures) store(tile.weight + at, weight);
      if constexpr (kAdvancesState) {
#pragma unroll
        for (int s = 0; s < kStates; ++s) store(tile.states[s] + at, new_states[s]);
      }
      if constexpr (kHasCopy && !kMeasures) store(tile.copy + at, weight);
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
  float sums[2] = {};
  update_range<kVector, kVectorsInFlight>(params, tile, 0, vectors_end, sums);
  update_range<1, 4>(params, tile, vectors_end, size, sums);

  // Leave the tile's sums for add_sums.cu.
  if constexpr (kMeasures) {
    reduce<kThreads>(sums, Add{});
    if (threadIdx.x == 0) {
      params.tile_sums[2 * i64(blockIdx.x)] = sums[0];
      params.tile_sums[2 * i64(blockIdx.x) + 1] = sums[1];
    }
  }
}
