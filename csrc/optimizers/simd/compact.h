// Adam's formula on compact state, for many tensors.
#pragma once

#include "common/simd/transpose.h"
#include "common/weight_storage.h"
#include "optimizers/moment_storage.h"
#include "optimizers/simd/operands.h"

namespace halfstep::optimizers {

// A run has a block for each lane, so that their scales are worked out together.
constexpr int kBlockVectors = kBlockElements / kLanes, kRunVectors = kBlockElements;
constexpr i64 kAhead = 2048;  // how many elements ahead each part prefetches

// Lane k gets the largest lane of rows[k].
inline Integers largest_of_each(Floats (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int k = 0; k < half; ++k) {
      const Floats a = rows[k], b = rows[k + half];
      rows[k] = Floats(larger(Ints(zip<0>(a, b, kAll)), Ints(zip<kLanes / 2>(a, b, kAll))));
    }
  }
  return Ints(rows[0]);
}

// For what Remainder::split returns.
inline void store_rounded(half* to, Floats a) { store(to, a); }
inline void store_rounded(bfloat16* to, Floats a) { write(to, narrow(Words(a) >> 16)); }

// One tensor, or a padded copy of its last block.
template <class Formula>
struct Compact {
  typename Formula::template Options<float> options;
  typename Formula::Factors factors;
  float inverse_scale;
  int floor;
  u32 step;
  Array weights, grads;
  u16* words;
  Scales* scales;
  std::int8_t* remainders;
  i64 first_block;
};

// An element's arithmetic is one long chain. In a loop of its own, each short part of it overlaps
// with the next elements', which doubles the speed.
template <class Formula, class Weight, class Grad, bool kHasRemainder>
HALFSTEP_LOOPS void update_blocks(const Compact<Formula> tensor, i64 begin, i64 end) {
  const Elements<Weight> weights = {tensor.weights};
  const Elements<Grad> grads = {tensor.grads};
  Words strides[kBlockVectors];
  for (int k = 0; k < kBlockElements; ++k) strides[k / kLanes][k % kLanes] = k * kDrawStride;

  for (i64 first = begin; first < end; first += kLanes) {
    const int blocks = smaller<i64>(end - first, kLanes);
    Floats exact[kRunVectors], state[kRunVectors][2], extremes[3][kLanes] = {};
    Scales scales[kLanes];
    u32 draws[kLanes];
    std::memcpy(scales, tensor.scales + first, blocks * sizeof(Scales));
    // Calls body(lanes, block, vector in the block, vector in the run).
    const auto for_each = [&](auto body) {
      for (int block = 0; block < blocks; ++block) {
#pragma GCC unroll 8
        for (int k = 0; k < kBlockVectors; ++k) {
          body(AllLanes{(first + block) * kBlockElements + k * kLanes}, block, k,
               block * kBlockVectors + k);
        }
      }
    };

    // Widen the weights.
    for_each([&](AllLanes lanes, int, int k, int at) {
      if (k * kLanes % 32 == 0) weights.prefetch(lanes.at + kAhead);
      exact[at] = weights.load(lanes);
      if constexpr (kHasRemainder) {
        exact[at] = Remainder<Weight>::joined(exact[at], load_bytes(tensor.remainders + lanes.at));
      }
    });

    // Update in fp32.
    for_each([&](AllLanes lanes, int block, int k, int at) {
      if (k * kLanes % 32 == 0) grads.prefetch(lanes.at + kAhead);
      scales[block].decode(load_shorts(tensor.words + lanes.at), state[at]);
      const Floats grad = grads.load(lanes) * tensor.inverse_scale;
      exact[at] = Formula::update(exact[at], grad, state[at], tensor.options, tensor.factors);
    });

    // Write the weights.
    for (int block = 0; block < blocks; ++block) {
      draws[block] = block_draw(tensor.step, tensor.first_block + first + block);
    }
    for_each([&](AllLanes lanes, int block, int k, int at) {
      if constexpr (kHasRemainder) {
        if (k == 0) prefetch(tensor.remainders, lanes.at + kAhead);
        Words remainder;
        const Floats weight =
            Remainder<Weight>::split(exact[at], draws[block] + strides[k], remainder);
        store_bytes(tensor.remainders + lanes.at, remainder);
        store_rounded(tensor.weights.template as<Weight>() + lanes.at, weight);
      } else {
        weights.store(lanes, exact[at]);
      }
    });

    // Fit the scales to the new moments, and write both.
    for (int block = 0; block < blocks; ++block) {
      const i64 ahead = (first + block) * kBlockElements + kAhead;
      prefetch(tensor.words, ahead), prefetch(tensor.words, ahead + 32);
      prefetch(tensor.scales, ahead / kBlockElements);
      Extremes own;
#pragma GCC unroll 8
      for (int k = 0; k < kBlockVectors; ++k) {
        Floats(&pair)[2] = state[block * kBlockVectors + k];
        const Moments moments = Moments::of(pair, tensor.floor);
        own.include(moments, tensor.floor);
        pair[0] = moments.ratio, pair[1] = Floats(moments.second);
      }
      extremes[0][block] = Floats(own.ratio), extremes[1][block] = Floats(own.second);
      extremes[2][block] = Floats(own.depth);
    }
    const Extremes all = {largest_of_each(extremes[0]), largest_of_each(extremes[1]),
                          largest_of_each(extremes[2])};
    const Floats ratio_steps = all.ratio_step();
    const Words grids = all.grid(tensor.floor);
    for (int block = 0; block < blocks; ++block) scales[block] = {ratio_steps[block], grids[block]};
    std::memcpy(tensor.scales + first, scales, blocks * sizeof(Scales));
    for (int block = 0; block < blocks; ++block) {
      const Scales own = scales[block];
#pragma GCC unroll 8
      for (int k = 0; k < kBlockVectors; ++k) {
        const Floats(&pair)[2] = state[block * kBlockVectors + k];
        const Words words = own.encode({pair[0], Ints(pair[1])}, draws[block] + strides[k]);
        write(tensor.words + (first + block) * kBlockElements + k * kLanes, narrow(words));
      }
    }
  }
}

template <class Formula>
void update_whole_blocks(const Compact<Formula>& tensor, i64 begin, i64 end) {
  const Dtype dtype = tensor.weights.dtype;
  const auto run_as = [&](auto type) {
    using Weight = decltype(type);
    tensor.grads.dtype == dtype ? update_blocks<Formula, Weight, Weight, true>(tensor, begin, end)
                                : update_blocks<Formula, Weight, Absent, true>(tensor, begin, end);
  };
  if (!tensor.remainders) return update_blocks<Formula, Absent, Absent, false>(tensor, begin, end);
  dtype == Dtype::kHalf ? run_as(half{}) : run_as(bfloat16{});
}

// A tensor's last block, if it is not whole, is updated in a copy that is padded with zeros.
template <class Formula>
void update_last_block(const Compact<Formula>& tensor) {
  const i64 block = tensor.weights.size / kBlockElements, at = block * kBlockElements;
  const i64 count = tensor.weights.size - at;
  const auto size_of = [](const Array& array) { return array.dtype == Dtype::kFloat ? 4 : 2; };
  void* sources[] = {tensor.grads.data, tensor.weights.data, tensor.words, tensor.remainders};
  const int sizes[] = {size_of(tensor.grads), size_of(tensor.weights), 2, 1};
  float padded[4][kBlockElements] = {};
  const auto part = [&](int k) { return static_cast<char*>(sources[k]) + at * sizes[k]; };
  const int parts = tensor.remainders ? 4 : 3;

  for (int k = 0; k < parts; ++k) std::memcpy(padded[k], part(k), count * sizes[k]);
  Compact<Formula> copy = tensor;
  copy.grads.data = padded[0], copy.weights.data = padded[1];
  copy.words = reinterpret_cast<u16*>(padded[2]);
  if (tensor.remainders) copy.remainders = reinterpret_cast<std::int8_t*>(padded[3]);
  copy.scales += block, copy.first_block = block;
  update_whole_blocks(copy, 0, 1);
  for (int k = 1; k < parts; ++k) std::memcpy(part(k), padded[k], count * sizes[k]);
}

// As run_pass, with the moments and then their scales as the state. `floor` is that of
// compact_moments.py.
template <class Formula>
void update_compact(Team team, const Arrays& weights, const Arrays& grads, const Arrays& states,
                    const Arrays& remainders, const Arrays& steps, double lr, double grad_scale,
                    Array found_inf, const Reals& options, bool ignores_subnormals, i64 floor) {
  if (found_inf && *found_inf.as<float>() != 0) return;
  const auto exact = options_from<Formula, double>(options);
  std::vector<Compact<Formula>> tensors;
  for (std::size_t k = 0; k < weights.size(); ++k) {
    const float step = ++*steps[k].as<float>();
    tensors.push_back({options_from<Formula, float>(options), Formula::factors(exact, lr, step),
                       float(1 / grad_scale), int(floor), u32(i64(step)), weights[k], grads[k],
                       states[k].as<u16>(), states[weights.size() + k].as<Scales>(),
                       remainders.empty() ? nullptr : remainders[k].as<std::int8_t>(), 0});
  }

  const Tiling tiling(weights, kTile);
  team = team.flushing_subnormals(ignores_subnormals);
  team.sized_for(tiling.elements).run(tiling.tiles.size(), [&](i64 task) {
    const auto [tensor, begin, end] = tiling.tiles[task];
    update_whole_blocks(tensors[tensor], begin / kBlockElements, end / kBlockElements);
    if (end % kBlockElements) update_last_block(tensors[tensor]);
  });
}

}  // namespace halfstep::optimizers
