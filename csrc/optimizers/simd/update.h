// A formula on many tensors: unscale and clip, update, and write the rounded copy, in one pass.
#pragma once

#include "common/weight_storage.h"
#include "optimizers/simd/operands.h"

namespace halfstep::optimizers {

// All that is the same for the elements of one tensor.
template <class Formula>
struct Constants {
  typename Formula::template Options<float> options;
  typename Formula::Factors factors;
  std::array<float*, Formula::kStates> states;
  float inverse_scale;
  bool refresh;  // the weights are masters, and a copy that was edited overrides its master
};

constexpr i64 kPrefetchDistance = 256;

using Sums = std::array<double, 2>;

// `Narrow` is the type of the gradients and of any copies.
template <class Formula, bool kMeasures, class Weight, class Narrow>
HALFSTEP_LOOPS Sums pass_over_tile(const Elements<Weight> weights, const Elements<Narrow> grads,
                                   const Elements<Narrow> copies, Tile tile,
                                   const Constants<Formula> constants) {
  constexpr bool kAdvancesState = kMeasures || !kTakesTwoPasses<Formula>;
  const auto body = [&](auto lanes, [[maybe_unused]] Floats* sums) {
    // The CPU's own prefetcher stops at the end of each page, in each of these streams.
    const i64 ahead = lanes.at + kPrefetchDistance;
    weights.prefetch(ahead);
    if constexpr (kAdvancesState) grads.prefetch(ahead);
    if (constants.refresh) copies.prefetch(ahead);
#pragma GCC unroll 4
    for (int s = 0; s < Formula::kStates; ++s) prefetch(constants.states[s], ahead);

    Floats weight = weights.load(lanes), grad = {}, state[kStateSlots<Formula>];
    if (constants.refresh) {
      const Floats copy = copies.load(lanes);
      copies.visit(
          [&](auto type) { weight = is_edited<decltype(type)>(weight, copy) ? copy : weight; });
    }
#pragma GCC unroll 4
    for (int s = 0; s < Formula::kStates; ++s) state[s] = lanes.load(constants.states[s]);
    if constexpr (kAdvancesState) grad = grads.load(lanes) * constants.inverse_scale;

    if constexpr (kMeasures) {
      Floats terms[2];
      Formula::measure(weight, grad, state, constants.options, constants.factors, terms);
      sums[0] += lanes.only(terms[0] * terms[0]);
      sums[1] += lanes.only(terms[1] * terms[1]);
    } else {
      weight = Formula::update(weight, grad, state, constants.options, constants.factors);
      weights.store(lanes, weight);
      if (copies.array) copies.store(lanes, weight);
    }
    if constexpr (kAdvancesState) {
#pragma GCC unroll 4
      for (int s = 0; s < Formula::kStates; ++s) lanes.store(constants.states[s], state[s]);
    }
  };
  if constexpr (kMeasures) return sum_vectors<2>(tile.begin, tile.end, body);
  if constexpr (!kMeasures) {
    for_each_vector(tile.begin, tile.end, [&](auto lanes) { body(lanes, nullptr); });
  }
  return {};
}

// One pass over each weight. The lists are the Columns of formula.py, with those of the state end
// to end. Its Settings follow, and then what the formula gives. The first of two passes counts the
// step and writes two `sums` for each tensor, which the second reads.
template <class Formula, bool kMeasures>
void run_pass(Team team, const Arrays& weights, const Arrays& grads, const Arrays& states,
              const Arrays& copies, const Arrays& steps, double lr, double grad_scale,
              Array found_inf, bool refresh, i64 step, const Reals& options,
              bool ignores_subnormals, Array sums) {
  if (found_inf && *found_inf.as<float>() != 0) return;
  const bool is_second = sums && !kMeasures;
  const Tiling tiling(weights, kTile);
  const auto exact = options_from<Formula, double>(options);
  std::vector<Constants<Formula>> constants(weights.size(), {options_from<Formula, float>(options),
                                                             {},
                                                             {},
                                                             float(1 / grad_scale),
                                                             refresh && !copies.empty()});
  for (std::size_t tensor = 0; tensor < weights.size(); ++tensor) {
    const double count = steps.empty() ? double(step) : *steps[tensor].as<float>() += !is_second;
    const float* measured = is_second ? sums.as<float>() + 2 * tensor : nullptr;
    constants[tensor].factors = factors_of<Formula>(exact, lr, count, measured);
    for (int s = 0; s < Formula::kStates; ++s) {
      constants[tensor].states[s] = states[s * weights.size() + tensor].as<float>();
    }
  }

  std::vector<Sums> of_tile(tiling.tiles.size());
  team = team.flushing_subnormals(ignores_subnormals);
  team.sized_for(tiling.elements).run(tiling.tiles.size(), [&](i64 task) {
    const Tile tile = tiling.tiles[task];
    const Array weight = weights[tile.tensor], grad = grads[tile.tensor];
    const Array copy = copies.empty() ? Array{} : copies[tile.tensor];
    const auto run_as = [&](auto weight_type, auto narrow_type) {
      of_tile[task] =
          pass_over_tile<Formula, kMeasures, decltype(weight_type), decltype(narrow_type)>(
              {weight}, {grad}, {copy}, tile, constants[tile.tensor]);
    };
    if (weight.dtype == Dtype::kFloat && (!copy || copy.dtype == grad.dtype)) {
      with_type(grad.dtype, [&](auto type) { run_as(float{}, type); });
    } else {
      run_as(Absent{}, Absent{});
    }
  });

  if constexpr (kMeasures) {
    std::vector<double> totals(2 * weights.size());
    for (std::size_t task = 0; task < of_tile.size(); ++task) {
      for (int k = 0; k < 2; ++k) totals[2 * tiling.tiles[task].tensor + k] += of_tile[task][k];
    }
    for (std::size_t k = 0; k < totals.size(); ++k) sums.as<float>()[k] = totals[k];
  }
}

}  // namespace halfstep::optimizers
