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
#pragma once

#include "common/values.h"

#ifdef HALFSTEP_LANES
#include "optimizers/simd/update.h"
#define HALFSTEP_FORMULA(name, Struct) \
  HALFSTEP_NAMED_KERNEL(optimizers, name, halfstep::optimizers::update<Struct>)
#else
#define HALFSTEP_FORMULA(name, Struct) using Formula = Struct
#endif
