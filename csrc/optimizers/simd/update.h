// A formula on many tensors: unscale and clip, update, and write the rounded copy, in one pass.
#pragma once

#include <array>
#include <type_traits>

#include "common/simd/kernel.h"
#include "common/simd/loops.h"
#include "common/weight_storage.h"

namespace halfstep::optimizers {

constexpr i64 kTile = 1 << 17;

// All that is the same for the elements of one tensor.
template <class Formula>
struct Constants {
  typename Formula::template Options<float> options;
  typename Formula::Factors factors;
  std::array<float*, Formula::kStates> states;
  float inverse_scale;
  bool refresh;  // the weights are masters, and a copy that was edited overrides its master
};

template <class Formula, class Weight, class Grad, class Copy>
HALFSTEP_LOOPS void update_tile(Weight* weights, const Grad* grads, Copy* copies, Tile tile,
                                const Constants<Formula> constants) {
  constexpr bool kHasCopy = !std::is_same_v<Copy, Absent>;
  for_each_vector(tile.begin, tile.end, [&](auto lanes) {
    Floats weight = lanes.load(weights), state[Formula::kStates];
    if constexpr (kHasCopy) {
      if (constants.refresh) {
        const Floats copy = lanes.load(copies);
        weight = is_edited<Copy>(weight, copy) ? copy : weight;
      }
    }
#pragma GCC unroll 4
    for (int s = 0; s < Formula::kStates; ++s) state[s] = lanes.load(constants.states[s]);
    const Floats grad = lanes.load(grads) * constants.inverse_scale;
    weight = Formula::update(weight, grad, state, constants.options, constants.factors);

    lanes.store(weights, weight);
#pragma GCC unroll 4
    for (int s = 0; s < Formula::kStates; ++s) lanes.store(constants.states[s], state[s]);
    if constexpr (kHasCopy) lanes.store(copies, weight);
  });
}

template <class Formula, class Number>
auto options_from(const Reals& values) {
  typename Formula::template Options<Number> options;
  std::array<Number, sizeof options / sizeof(Number)> numbers;
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = values.at(i);
  std::memcpy(&options, numbers.data(), sizeof options);
  return options;
}

// Counts a step and updates each weight. The lists are the Columns of formula.py, with those of the
// state end to end. Its Settings follow, and then what the formula gives.
template <class Formula>
void update(Team team, const Arrays& weights, const Arrays& grads, const Arrays& states,
            const Arrays& copies, const Arrays& steps, double lr, double grad_scale,
            Array found_inf, bool refresh, i64 step, const Reals& options,
            bool ignores_subnormals) {
  if (found_inf && *found_inf.as<float>() != 0) return;
  const Tiling tiling(weights, kTile);
  const auto exact = options_from<Formula, double>(options);
  std::vector<Constants<Formula>> constants(
      weights.size(),
      {options_from<Formula, float>(options), {}, {}, float(1 / grad_scale), refresh});
  for (std::size_t tensor = 0; tensor < weights.size(); ++tensor) {
    const double count = steps.empty() ? double(step) : ++*steps[tensor].as<float>();
    constants[tensor].factors = Formula::factors(exact, lr, count);
    for (int s = 0; s < Formula::kStates; ++s) {
      constants[tensor].states[s] = states[s * weights.size() + tensor].as<float>();
    }
  }

  team = team.flushing_subnormals(ignores_subnormals);
  team.sized_for(tiling.elements).run(tiling.tiles.size(), [&](i64 task) {
    const Tile tile = tiling.tiles[task];
    const Array weight = weights[tile.tensor], grad = grads[tile.tensor];
    const Array copy = copies.empty() ? Array{} : copies[tile.tensor];
    with_type(weight.dtype, [&](auto weight_type) {
      with_type(grad.dtype, [&](auto grad_type) {
        with_optional_type(copy.dtype, [&](auto copy_type) {
          update_tile(weight.as<decltype(weight_type)>(), grad.as<decltype(grad_type)>(),
                      copy.as<decltype(copy_type)>(), tile, constants[tile.tensor]);
        });
      });
    });
  });
}

}  // namespace halfstep::optimizers
