// A formula is a struct that says how one element is updated. Its file, such as adam.cpp, is
// compiled both into the CUDA kernels and into a SIMD kernel. It has these members:
//
//   kStates            how many tensors of state a weight has
//   Options<Number>    the Python formula's constants(), in their order
//   Factors            up to three floats that are the same for all elements of a tensor
//   factors(options, lr, step)
//   update(weight, grad, state, options, factors)   returns the new weight, and changes state
//
// The file ends with HALFSTEP_FORMULA(its name, the struct).
//
// A formula that needs sums over a whole tensor takes two passes. It adds HALFSTEP_MEASURE(its
// name, the struct), and these members. Its update then gets no gradient, and keeps no state.
//
//   measure(weight, grad, state, options, factors, terms)   changes state, and gives two terms
//   rescaled(options, factors, sums)   the update's factors, from the sums of the terms' squares
#pragma once

#include "common/values.h"

template <class Formula, class = void>
constexpr bool kTakesTwoPasses = false;
template <class Formula>
constexpr bool kTakesTwoPasses<Formula, decltype(void(&Formula::rescaled))> = true;

// An array cannot be empty.
template <class Formula>
constexpr int kStateSlots = Formula::kStates ? Formula::kStates : 1;

// `sums` is null, except in a second pass.
template <class Formula, class Options>
inline auto factors_of(const Options& options, Real lr, Real step, const float* sums) {
  const auto factors = Formula::factors(options, lr, step);
  if constexpr (kTakesTwoPasses<Formula>) {
    if (sums) return Formula::rescaled(options, factors, sums);
  }
  return factors;
}

#ifdef HALFSTEP_LANES
#include "optimizers/simd/compact.h"
#include "optimizers/simd/update.h"
#define HALFSTEP_FORMULA(name, Struct) \
  HALFSTEP_NAMED_KERNEL(optimizers, name, (halfstep::optimizers::run_pass<Struct, false>))
#define HALFSTEP_MEASURE(name, Struct) \
  HALFSTEP_NAMED_KERNEL(optimizers, measure_##name, (halfstep::optimizers::run_pass<Struct, true>))
#define HALFSTEP_COMPACT_FORMULA(name, Struct) \
  HALFSTEP_NAMED_KERNEL(optimizers, name, halfstep::optimizers::update_compact<Struct>)
#else
#define HALFSTEP_FORMULA(name, Struct) using Formula = Struct
#define HALFSTEP_MEASURE HALFSTEP_FORMULA
#define HALFSTEP_COMPACT_FORMULA HALFSTEP_FORMULA
#endif
