// The three products of a low-rank adapter. Each makes one pass over some columns of a wide matrix,
// with dropout on the way. The narrow side, `low`, and the weight are fp32.
#include <deque>

#include "models/simd/elementwise.h"

namespace halfstep::models {
namespace {

constexpr int kBlockRows = 24;

// Some columns of a contiguous matrix. Dropout counts columns from the first of them.
template <class T>
struct Columns {
  T* first;
  i64 rows, width, stride;
  Dropout dropout;

  T* operator[](i64 row) const { return first + row * stride; }

  Mask mask(i64 row, u16* draws) const {
    if (dropout.seed) draw_row(*dropout.seed.template as<u64>(), row, width, draws);
    return {dropout.seed ? draws : nullptr, dropout.threshold, dropout.scale};
  }

  // A block of rows in fp32, after dropout. Zeros lie past the last row and the last column.
  HALFSTEP_LOOPS void widen(Range some, const Scratch<float>& block, u16* draws) const {
    for (i64 i = 0; i < kBlockRows; ++i) {
      if (some.begin + i >= some.end) {
        std::fill_n(block[i], block.stride(), 0.0f);
        continue;
      }
      const T* const from = (*this)[some.begin + i];
      const Mask own = mask(some.begin + i, draws);
      for_each_vector(0, width, [&](auto lanes) {
        store(block[i] + lanes.at, own.apply(lanes.at, lanes.load(from)));
      });
    }
  }
};

template <class Visit>
void with_columns(Array matrix, i64 stride, i64 start, i64 width, Dropout dropout, Visit visit) {
  with_type(matrix.dtype, [&](auto type) {
    using T = decltype(type);
    visit(Columns<T>{matrix.as<T>() + start, matrix.size / stride, width, stride, dropout});
  });
}

// Calls visit(part, rows) for each block of rows. The blocks of one part run in order.
template <class Visit>
void for_each_block(Team team, i64 rows, i64 width, i64 parts, Visit visit) {
  const i64 blocks = (rows + kBlockRows - 1) / kBlockRows;
  team.sized_for(rows * width).run(parts, [&](i64 part) {
    const Range own = part_of(blocks, parts, part);
    for (i64 block = own.begin; block < own.end; ++block)
      visit(part, Range{block * kBlockRows, std::min(rows, (block + 1) * kBlockRows)});
  });
}

// A block of rows, and room for a row's draws, for each part.
class Blocks {
 public:
  Blocks(i64 parts, i64 width) : draws(parts, width + kDrawnTogether) {
    for (i64 part = 0; part < parts; ++part) values.emplace_back(kBlockRows, width);
  }
  std::deque<Scratch<float>> values;
  const Scratch<u16> draws;
};

HALFSTEP_LOOPS void project_block(const Scratch<float>& block, i64 rows, i64 width,
                                  const float* weight, i64 rank, float scale, float* low) {
  constexpr int kRows = 3, kRanks = 4;
  for (i64 first = 0; first < rank; first += kRanks) {
    const float* weights[kRanks];
    for (int j = 0; j < kRanks; ++j) weights[j] = weight + std::min(first + j, rank - 1) * width;
    for (i64 row = 0; row < rows; row += kRows) {
      Floats sums[kRows][kRanks] = {};
      for_each_vector(0, width, [&](auto lanes) {
#pragma GCC unroll 4
        for (int j = 0; j < kRanks; ++j) {
          const Floats factor = lanes.load(weights[j]);
#pragma GCC unroll 4
          for (int i = 0; i < kRows; ++i)
            sums[i][j] = multiply_add(load(block[row + i] + lanes.at), factor, sums[i][j]);
        }
      });
#pragma GCC unroll 12
      for (int at = 0; at < kRows * kRanks; ++at) {
        const int i = at / kRanks, j = at % kRanks;
        if (row + i < rows && first + j < rank)
          low[(row + i) * rank + first + j] = scale * sum_of_lanes(sums[i][j]);
      }
    }
  }
}

// low = scale * dropout(columns) @ weight.T, for a weight of [rank, width].
void low_rank_project(Team team, Array matrix, i64 stride, i64 start, i64 width, Array seed,
                      int keep_threshold, float keep_scale, Array weight, float scale, Array low) {
  const i64 rank = weight.size / width, parts = 2 * team.threads();
  const Blocks blocks(parts, width);
  with_columns(matrix, stride, start, width, {seed, keep_threshold, keep_scale}, [&](auto columns) {
    for_each_block(team, columns.rows, width, parts, [&](i64 part, Range some) {
      columns.widen(some, blocks.values[part], blocks.draws[part]);
      project_block(blocks.values[part], some.end - some.begin, width, weight.as<float>(), rank,
                    scale, low.row<float>(some.begin, rank));
    });
  });
}
HALFSTEP_KERNEL(models, low_rank_project);

// block = low @ weight, for `rows` rows.
HALFSTEP_LOOPS void expand_block(const float* low, i64 rows, i64 rank, const float* weight,
                                 i64 width, const Scratch<float>& block) {
  constexpr int kRows = 8;
  for (i64 row = 0; row < rows; row += kRows) {
    const float* lows[kRows];
    for (int i = 0; i < kRows; ++i) lows[i] = low + std::min(row + i, rows - 1) * rank;
    for_each_vector(0, width, [&](auto lanes) {
      Floats sums[kRows] = {};
      for (i64 j = 0; j < rank; ++j) {
        const Floats factor = lanes.load(weight + j * width);
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i)
          sums[i] = multiply_add(broadcast(lows[i][j]), factor, sums[i]);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) store(block[row + i] + lanes.at, sums[i]);
    });
  }
}

template <class T>
HALFSTEP_LOOPS void add_row(const float* values, Mask mask, i64 width, T* total) {
  for_each_vector(0, width, [&](auto lanes) {
    lanes.store(total, lanes.load(total) + mask.apply(lanes.at, load(values + lanes.at)));
  });
}

// columns += dropout(low @ weight).
void low_rank_add(Team team, Array matrix, i64 stride, i64 start, i64 width, Array seed,
                  int keep_threshold, float keep_scale, Array weight, Array low) {
  const i64 rank = weight.size / width, parts = 2 * team.threads();
  const Blocks blocks(parts, width);
  with_columns(matrix, stride, start, width, {seed, keep_threshold, keep_scale}, [&](auto columns) {
    for_each_block(team, columns.rows, width, parts, [&](i64 part, Range some) {
      const Scratch<float>& block = blocks.values[part];
      expand_block(low.row<float>(some.begin, rank), some.end - some.begin, rank,
                   weight.as<float>(), width, block);
      for (i64 row = some.begin; row < some.end; ++row)
        add_row(block[row - some.begin], columns.mask(row, blocks.draws[part]), width,
                columns[row]);
    });
  });
}
HALFSTEP_KERNEL(models, low_rank_add);

// total += low.T @ block.
HALFSTEP_LOOPS void add_outer_products(const float* low, i64 rows, i64 rank,
                                       const Scratch<float>& block, i64 width, float* total) {
  constexpr int kRanks = 8;
  for (i64 first = 0; first < rank; first += kRanks) {
    const i64 count = std::min<i64>(kRanks, rank - first);
    float lows[kBlockRows][kRanks] = {};
    for (i64 row = 0; row < rows; ++row) std::copy_n(low + row * rank + first, count, lows[row]);
    for_each_vector(0, width, [&](auto lanes) {
      Floats sums[kRanks] = {};
      for (i64 row = 0; row < rows; ++row) {
        const Floats values = load(block[row] + lanes.at);
#pragma GCC unroll 8
        for (int j = 0; j < kRanks; ++j)
          sums[j] = multiply_add(broadcast(lows[row][j]), values, sums[j]);
      }
#pragma GCC unroll 8
      for (int j = 0; j < kRanks; ++j) {
        float* const to = total + (first + std::min<i64>(j, count - 1)) * width;
        if (j < count) lanes.store(to, lanes.load(to) + sums[j]);
      }
    });
  }
}

// Adds low.T @ dropout(columns) to `sums`, which is [parts, rank, width]. Each part takes its own
// rows whatever the number of threads, so the result repeats.
void low_rank_gradient(Team team, Array matrix, i64 stride, i64 start, i64 width, Array seed,
                       int keep_threshold, float keep_scale, Array low, Array sums) {
  const i64 rank = low.size / (matrix.size / stride), parts = sums.size / (rank * width);
  const Blocks blocks(parts, width);
  with_columns(matrix, stride, start, width, {seed, keep_threshold, keep_scale}, [&](auto columns) {
    for_each_block(team, columns.rows, width, parts, [&](i64 part, Range some) {
      columns.widen(some, blocks.values[part], blocks.draws[part]);
      add_outer_products(low.row<float>(some.begin, rank), some.end - some.begin, rank,
                         blocks.values[part], width, sums.row<float>(part, rank * width));
    });
  });
}
HALFSTEP_KERNEL(models, low_rank_gradient);

}  // namespace
}  // namespace halfstep::models
