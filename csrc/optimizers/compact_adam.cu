// Adam on compact state, for many tensors. Eight adjacent threads share a block of moments.
#include "common/table.cuh"
#include "common/weight_storage.h"
#include "optimizers/factors.cuh"
#include "optimizers/moment_storage.h"

constexpr int kVector = 8;
constexpr int kSharers = kBlockElements / kVector;

// Loads the first `count` of a thread's elements. The others are zero.
template <class T>
__forceinline__ Packed<T, kVector> load_some(T* from, int count, bool aligned) {
  if (aligned && count == kVector) return load<kVector>(from);
  Packed<T, kVector> packed = {};
  constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (i < count) packed.words[i / kPerWord] |= load<1>(from + i).words[0] << i % kPerWord * 16;
  }
  return packed;
}

template <class T>
__forceinline__ void store_some(T* to, const float (&values)[kVector], int count, bool aligned) {
  if (aligned && count == kVector) return store(to, values);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (i < count) to[i] = round_to<T>(values[i]);
  }
}

// A thread's codes, of one or two bytes each.
template <class Code>
struct Codes {
  static constexpr int kBits = 8 * sizeof(Code), kPerWord = 32 / kBits;
  u32 words[kVector / kPerWord] = {};

  __forceinline__ u32 get(int i) const { return Code(words[i / kPerWord] >> i % kPerWord * kBits); }
  __forceinline__ void put(int i, u32 code) {
    words[i / kPerWord] |= (code & ((1 << kBits) - 1)) << i % kPerWord * kBits;
  }

  __forceinline__ void load_from(const Code* from, int count, bool aligned) {
    if (aligned && count == kVector) {
      return kBits == 8 ? load_8_bytes(from, words) : load_16_bytes(from, words);
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (i < count) put(i, from[i]);
    }
  }

  __forceinline__ void store_to(Code* to, int count, bool aligned) const {
    if (aligned && count == kVector) {
      return kBits == 8 ? store_8_bytes(to, words) : store_16_bytes(to, words);
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (i < count) to[i] = get(i);
    }
  }
};

__forceinline__ int largest_of_sharers(int value) {
#pragma unroll
  for (int distance = kSharers / 2; distance > 0; distance /= 2) {
    value = larger(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

template <class W>
__forceinline__ void update_tile(const Params& params) {
  // Find this block's elements, and their tensor's factors.
  const auto [tensor, start, size] = find_tile<kTile>(params.sizes, params.first_blocks);
  W* weights = params.weights[tensor] + start;
  Grad* grads = params.grads[tensor] + start;
  short* words = params.moments[tensor] + start;
  signed char* remainders = kHasRemainder ? params.remainders[tensor] + start : nullptr;
  u32* scales = params.scales[tensor] + start / kBlockElements * 2;
  const bool aligned = are_aligned<kVector>(weights, grads, words, remainders);
  const u32 step = u32(*params.steps[tensor]);
  const auto loaded = load<4>(params.factors + 4 * (params.first_tensor + tensor));
  TensorFactors of_tensor;
#pragma unroll
  for (int i = 0; i < 4; ++i) of_tensor.floats[i] = loaded[i];
  const auto& [inverse_scale, factors] = of_tensor.named;

  // All threads take each turn, because they shuffle.
#pragma unroll 1
  for (int turn = 0; turn < size; turn += kThreads * kVector) {
    const int at = turn + threadIdx.x * kVector, block = at / kBlockElements;
    const int count = smaller(size - at, kVector);
    const bool leads = threadIdx.x % kSharers == 0 && count > 0;
    const auto old_weights = load_some(weights + at, count, aligned);
    const auto grad = load_some(grads + at, count, aligned);
    Codes<short> old_words, new_words;
    Codes<signed char> old_remainders, new_remainders;
    old_words.load_from(words + at, count, aligned);
    if constexpr (kHasRemainder) old_remainders.load_from(remainders + at, count, aligned);
    u32 pair[2] = {};
    if (leads) load_8_bytes(scales + 2 * block, pair);
    const int leader = threadIdx.x / kSharers * kSharers;
    const Scales old = {from_bits(__shfl_sync(0xffffffffu, pair[0], leader)),
                        __shfl_sync(0xffffffffu, pair[1], leader)};
    const u32 draw =
        block_draw(step, start / kBlockElements + block) + at % kBlockElements * kDrawStride;

    // Update in fp32, and write the weights.
    float new_weights[kVector];
    Moments moments[kVector];
    Extremes extremes;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      float weight = old_weights[i], state[2];
      if constexpr (kHasRemainder) weight = Remainder<W>::joined(weight, old_remainders.get(i));
      old.decode(old_words.get(i), state);
      weight = Formula::update(weight, grad[i] * inverse_scale, state, options_in(params), factors);
      if constexpr (kHasRemainder) {
        u32 remainder;
        weight = Remainder<W>::split(weight, draw + i * kDrawStride, remainder);
        new_remainders.put(i, remainder);
      }
      new_weights[i] = weight;
      moments[i] = Moments::of(state, params.floor);
      extremes.include(moments[i], params.floor);
    }
    store_some(weights + at, new_weights, count, aligned);
    if constexpr (kHasRemainder) new_remainders.store_to(remainders + at, count, aligned);

    // Fit the scales to the new moments, and write both.
    extremes = {largest_of_sharers(extremes.ratio), largest_of_sharers(extremes.second),
                largest_of_sharers(extremes.depth)};
    const Scales fitted = {extremes.ratio_step(), extremes.grid(params.floor)};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      new_words.put(i, fitted.encode(moments[i], draw + i * kDrawStride));
    }
    new_words.store_to(words + at, count, aligned);
    pair[0] = bits_of(fitted.ratio_step), pair[1] = fitted.grid;
    if (leads) store_8_bytes(scales + 2 * block, pair);
  }
}

// Three blocks share a multiprocessor where their registers then do not spill.
#if __CUDA_ARCH__ >= 750 && __CUDA_ARCH__ <= 900
constexpr int kLeastBlocks = 3;
#else
constexpr int kLeastBlocks = 2;
#endif

extern "C" __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    compact_adam(const GRID_CONSTANT Params params) {
  if (!params.found_inf || *params.found_inf == 0.0f) update_tile<Weight>(params);
}
