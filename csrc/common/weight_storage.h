// The kernels' side of weight_storage.py.
#pragma once

#include "common/values.h"

// A weight that no longer equals its rounded master was loaded or edited, and replaces that master.
template <class Weight>
inline auto is_edited(Values master, Values weight) {
  return rounded_to<Weight>(master) != weight;
}
