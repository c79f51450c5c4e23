// Sums the squares of many tensors a tile at a time, and scales each tile while it is in cache.
#include <cmath>

#include "common/simd/kernel.h"
#include "common/simd/loops.h"
#include "common/simd/memory.h"

namespace halfstep::amp {
namespace {

constexpr i64 kTile = 1 << 16;
constexpr i64 kPrefetchDistance = 1024;
// Squares overflow fp32 from 2^64 on, long before the values do. Such a tile is summed again,
// shrunk.
constexpr float kShrink = 0x1p-70f;

template <class Source>
HALFSTEP_LOOPS double sum_of_squares(const Source* source, Tile tile, float factor) {
  const auto sums = sum_vectors<1>(tile.begin, tile.end, [&](auto lanes, Floats* sums) {
    prefetch(source, lanes.at + kPrefetchDistance);
    const Floats values = lanes.load(source) * factor;
    sums[0] = multiply_add(values, values, sums[0]);
  });
  return sums[0] / (double(factor) * factor);
}

template <class Source, class Target>
HALFSTEP_LOOPS void multiply(const Source* source, Tile tile, float factor, Target* target) {
  for_each_vector(tile.begin, tile.end,
                  [&](auto lanes) { lanes.store(target, lanes.load(source) * factor); });
}

}  // namespace

// The L2 norm of each source * multiplier. Targets, if there are any, receive the products; a
// target may be its source. Each list has one dtype, and no multiplier stands for 1. With
// `inverts`, its reciprocal is used.
void scaled_norms(Team team, const Arrays& sources, const Arrays& targets, Array multiplier,
                  bool inverts, Array norms) {
  const float given = multiplier ? *multiplier.as<float>() : 1;
  const float factor = inverts ? 1 / given : given;
  const Tiling tiling(sources, kTile);
  std::vector<double> tile_sums(tiling.tiles.size()), sums(sources.size());
  for (const Array& target : targets) prefer_huge_pages(target);

  team.sized_for(tiling.elements).run(tiling.tiles.size(), [&](i64 task) {
    const Tile tile = tiling.tiles[task];
    with_type(sources[tile.tensor].dtype, [&](auto source_type) {
      const auto* source = sources[tile.tensor].as<decltype(source_type)>();
      const double sum = sum_of_squares(source, tile, 1);
      tile_sums[task] = std::isinf(sum) ? sum_of_squares(source, tile, kShrink) : sum;
      if (targets.empty()) return;
      with_type(targets[tile.tensor].dtype, [&](auto target_type) {
        multiply(source, tile, factor, targets[tile.tensor].as<decltype(target_type)>());
      });
    });
  });

  for (std::size_t task = 0; task < tile_sums.size(); ++task) {
    sums[tiling.tiles[task].tensor] += tile_sums[task];
  }
  for (std::size_t tensor = 0; tensor < sums.size(); ++tensor) {
    norms.as<float>()[tensor] = std::sqrt(sums[tensor]) * std::fabs(factor);
  }
}
HALFSTEP_KERNEL(amp, scaled_norms);

}  // namespace halfstep::amp
