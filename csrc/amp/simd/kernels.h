// The SIMD kernel of loss scaling.
#pragma once

#include "common/simd/team.h"
#include "common/simd/tiles.h"

namespace halfstep::amp {

// The L2 norm of each source * multiplier. Targets, if there are any, receive the products; a
// target may be its source. Each list has one dtype, and no multiplier stands for 1.
void scaled_norms(Team team, const Arrays& sources, const Arrays& targets, Array multiplier,
                  Array norms);

}  // namespace halfstep::amp
