// Cuts a list of tensors into tasks.
#pragma once

#include <vector>

#include "common/simd/array.h"

namespace halfstep {

using Arrays = std::vector<Array>;

struct Tile {
  i64 tensor;
  i64 begin, end;
};

struct Tiling {
  std::vector<Tile> tiles;  // in order, and none for an empty tensor
  i64 elements = 0;

  Tiling(const Arrays& tensors, i64 tile_size) {
    for (i64 tensor = 0; tensor < i64(tensors.size()); ++tensor) {
      const i64 size = tensors[tensor].size;
      for (i64 begin = 0; begin < size; begin += tile_size) {
        tiles.push_back({tensor, begin, begin + tile_size < size ? begin + tile_size : size});
      }
      elements += size;
    }
  }
};

}  // namespace halfstep
