// output[i] = input[index[i]], or zeros where that index is negative.
#include <algorithm>
#include <cstring>

#include "common/simd/kernel.h"

namespace halfstep::models {
namespace {

void take_rows(Team team, Array input, Array index, Array output, i64 row_bytes) {
  if (!output.size) return;
  const i64 parts = std::clamp<i64>(output.size / (4 * kElementsPerThread), 1, index.size);
  team.run(parts, [&](i64 part) {
    const Range own = part_of(index.size, parts, part);
    for (i64 row = own.begin; row < own.end; ++row) {
      char* to = output.as<char>() + row * row_bytes;
      if (const i64 source = index.as<i64>()[row]; source >= 0) {
        std::memcpy(to, input.as<char>() + source * row_bytes, row_bytes);
      } else {
        std::memset(to, 0, row_bytes);
      }
    }
  });
}
HALFSTEP_KERNEL(models, take_rows);

}  // namespace
}  // namespace halfstep::models
