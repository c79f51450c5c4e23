// gelu(input + bias), its gradient, or both. `grad_input` may be `grad`.
#include <algorithm>

#include "common/simd/kernel.h"
#include "common/simd/loops.h"
#include "common/simd/memory.h"
#include "models/gelu.h"

namespace halfstep::models {
namespace {

// Each is a row, or null.
template <class T>
struct GeluRows {
  const T *input, *bias, *grad;
  T *output, *grad_input;
};

template <Gelu kGelu(Values), class T>
HALFSTEP_LOOPS void activate(GeluRows<T> rows, i64 width) {
  constexpr i64 kAhead = 2048 / sizeof(T);
  for_each_vector(0, width, [&](auto lanes) {
    prefetch(rows.input, lanes.at + kAhead);
    const Floats input = lanes.load(rows.input);
    const Gelu gelu = kGelu(rows.bias ? input + lanes.load(rows.bias) : input);
    if (rows.output) lanes.store(rows.output, gelu.value());
    if (rows.grad) lanes.store(rows.grad_input, lanes.load(rows.grad) * gelu.slope());
  });
}

void bias_gelu(Team team, Array input, Array bias, Array grad, Array output, Array grad_input,
               i64 width, bool tanh) {
  if (!input.size) return;
  const i64 rows = input.size / width;
  const i64 parts = std::clamp<i64>(input.size / kElementsPerThread, 1, rows);
  prefer_huge_pages(output);
  with_type(input.dtype, [&](auto type) {
    using T = decltype(type);
    const auto activate_row = tanh ? activate<tanh_gelu, T> : activate<erf_gelu, T>;
    team.run(parts, [&](i64 part) {
      const Range own = part_of(rows, parts, part);
      for (i64 row = own.begin; row < own.end; ++row) {
        const auto of = [&](Array array) { return array ? array.as<T>() + row * width : nullptr; };
        activate_row({of(input), bias.as<T>(), of(grad), of(output), of(grad_input)}, width);
      }
    });
  });
}
HALFSTEP_KERNEL(models, bias_gelu);

}  // namespace
}  // namespace halfstep::models
