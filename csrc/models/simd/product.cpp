// A product of 16-bit matrices, summed in fp32 and rounded once, for CPUs that have no matrix unit.
// Any fast product first copies its operands into panels that suit the caches. This one widens them
// as it does so, or pairs them for AVX512-BF16, and rounds from registers, so no fp32 copy exists.
// Under autocast it also rounds fp32 weights as it reads them, and stores their gradients in fp32.
#include <memory>

#include "common/simd/kernel.h"
#include "models/simd/product_pairs.h"
#include "models/simd/product_panels.h"

namespace halfstep::models {
namespace {

// A tile of the result fills the registers: AVX2 has 16, and AVX-512 and NEON have 32.
constexpr int kTileRows = kLanes == 8 ? 6 : 12;
constexpr int kTileColumns = 2 * kLanes;
// A task keeps this block of the right operand in the second-level cache, and one panel of the left
// operand in the first.
constexpr i64 kBlockDepth = 384;
constexpr i64 kBlockColumns = kLanes == 16 ? 128 : 96;
// The left operand is widened for all tasks, this many floats at a time.
constexpr i64 kLeftFloats = 4 << 20;
constexpr i64 kRowsWidenedTogether = 16 * kTileRows;
constexpr i64 kMostRows = 16 * kRowsWidenedTogether;

constexpr i64 pieces(i64 size, i64 piece) { return (size + piece - 1) / piece; }

// Newly allocated memory costs a page fault for every page, so each thread keeps its own.
class Buffer {
 public:
  float* of(i64 floats) {
    if (floats > size_) memory_ = std::make_unique<Scratch<float>>(1, floats), size_ = floats;
    return (*memory_)[0];
  }

 private:
  std::unique_ptr<Scratch<float>> memory_;
  i64 size_ = 0;
};

using Tile = Floats[kTileRows][2];

// Adds the product of two panels to the first kRows of a tile, or starts the tile with it.
template <int kRows, bool kPaired>
HALFSTEP_LOOPS void multiply_panels(const float* left, const float* right, i64 depth,
                                    const float* upcoming, bool adds, Tile& tile) {
  Floats sums[kRows][2] = {};
#pragma GCC unroll 2
  for (i64 step = 0; step < depth; ++step, left += kTileRows, right += kTileColumns) {
    const Floats first = load(right), second = load(right + kLanes);
    prefetch(right, 8 * kTileColumns);
    if constexpr (kLanes == 16) prefetch(right, 8 * kTileColumns + kLanes);
    __builtin_prefetch(upcoming + step * (kTileRows * kTileColumns / kBlockColumns), 0, 2);
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      constexpr auto add = kPaired ? add_pair_products : multiply_add;
      // As bits, since a pair may read as a NaN that `broadcast` is free to change.
      const Floats factor = Floats(Words{} + read<u32>(left + row));
      sums[row][0] = add(factor, first, sums[row][0]);
      sums[row][1] = add(factor, second, sums[row][1]);
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
    tile[row][0] = adds ? tile[row][0] + sums[row][0] : sums[row][0];
    tile[row][1] = adds ? tile[row][1] + sums[row][1] : sums[row][1];
  }
}

template <int kBreadth, bool kPaired, class T, class Stored>
void fill(const Stack<T, Stored>& matrix, bool steps_are_rows, Range lines, Range steps,
          float* panels) {
  if constexpr (kPaired) {
    if (steps_are_rows)
      return fill_panels<kBreadth>(PairedRows<Stored>{matrix}, lines, steps, panels);
    fill_panels_transposing<kBreadth>(PairedColumns<Stored>{matrix}, lines, steps, panels);
  } else {
    if (steps_are_rows) return fill_panels<kBreadth>(matrix, lines, steps, panels);
    fill_panels_transposing<kBreadth>(matrix, lines, steps, panels);
  }
}

template <class T, class Right, class Out, bool kPaired>
struct Product {
  Stack<T> left;
  Stack<T, Right> right;
  bool left_transposed, right_transposed;
  std::vector<Right> bias;  // empty if there is none
  Out* out;
  bool adds_to_out;
  i64 rows, depth, columns;  // the depth counts a pair as one step

  i64 blocks() const { return pieces(depth, kBlockDepth); }
  // The blocks of the sum are nearly equal, and whole vectors long.
  i64 block_depth() const { return pieces(pieces(depth, blocks()), 16) * 16; }
  Range steps_of(i64 block) const {
    return {block * block_depth(), std::min(depth, (block + 1) * block_depth())};
  }

  void run(Team team) const {
    static thread_local Buffer left_buffer;
    const i64 most = std::clamp(kLeftFloats / depth, kRowsWidenedTogether, kMostRows);
    const i64 together = pieces(pieces(rows, pieces(rows, most)), kTileRows) * kTileRows;
    const i64 block_size = together / kTileRows * panel_size(kTileRows, block_depth());
    float* const panels = left_buffer.of(blocks() * block_size);

    for (i64 first = 0; first < rows; first += together) {
      const i64 count = std::min(together, rows - first);
      const auto panels_at = [&](i64 block, i64 row) {
        const Range steps = steps_of(block);
        const i64 size = panel_size(kTileRows, steps.end - steps.begin);
        return panels + block * block_size + (row - first) / kTileRows * size;
      };
      team.run(blocks() * pieces(count, kRowsWidenedTogether), [&](i64 task) {
        const i64 block = task % blocks(), row = first + task / blocks() * kRowsWidenedTogether;
        const Range lines = {row, std::min(first + count, row + kRowsWidenedTogether)};
        fill<kTileRows, kPaired>(left, left_transposed, lines, steps_of(block),
                                 panels_at(block, row));
      });

      // Rows are shared out only if the columns leave threads idle: each share widens them anew.
      const i64 across = pieces(columns, kBlockColumns), tiles = pieces(count, kTileRows);
      const i64 shares = std::min(pieces(3 * team.threads(), across), pieces(tiles, 4));
      team.run(across * shares, [&](i64 task) {
        const Range share = part_of(tiles, shares, task % shares);
        const i64 column = task / shares * kBlockColumns;
        multiply({first + share.begin * kTileRows, first + std::min(count, share.end * kTileRows)},
                 {column, std::min(columns, column + kBlockColumns)}, panels_at);
      });
    }
  }

  template <class PanelsAt>
  void multiply(Range some_rows, Range some_columns, PanelsAt panels_at) const {
    constexpr i64 kTilesAcross = kBlockColumns / kTileColumns;
    static thread_local Buffer right_buffer, sums_buffer;
    float* const panels = right_buffer.of(kTilesAcross * panel_size(kTileColumns, kBlockDepth));
    const i64 down = blocks() > 1 ? pieces(some_rows.end - some_rows.begin, kTileRows) : 1;
    Tile* const sums = reinterpret_cast<Tile*>(sums_buffer.of(down * kTileRows * kBlockColumns));

    for (i64 block = 0; block < blocks(); ++block) {
      const Range steps = steps_of(block);
      const i64 length = steps.end - steps.begin;
      const bool is_last = block + 1 == blocks();
      fill<kTileColumns, kPaired>(right, !right_transposed, some_columns, steps, panels);

      Tile* tile = sums;
      for (i64 row = some_rows.begin; row < some_rows.end; row += kTileRows) {
        const int count = int(std::min<i64>(kTileRows, some_rows.end - row));
        const auto inner_loop = count <= kTileRows / 3 ? multiply_panels<kTileRows / 3, kPaired>
                                : count <= kTileRows * 2 / 3
                                    ? multiply_panels<kTileRows * 2 / 3, kPaired>
                                    : multiply_panels<kTileRows, kPaired>;
        const float *from_left = panels_at(block, row), *from_right = panels;
        // Each tile of this row fetches a part of the next row's panel.
        const float* upcoming = from_left + panel_size(kTileRows, length);
        if (blocks() == 1) tile = sums;
        for (i64 column = some_columns.begin; column < some_columns.end; column += kTileColumns) {
          for (int i = 0; is_last && i < count; ++i) {
            for (int at = 0; at < kTileColumns; at += kCacheLine / sizeof(Out))
              prefetch(out, (row + i) * columns + column + at);
          }
          inner_loop(from_left, from_right, length, upcoming, block > 0, *tile);
          if (is_last) round_tile(*tile, row, count, column);
          ++tile;
          from_right += panel_size(kTileColumns, length);
          upcoming += length * kTileRows / kTilesAcross;
        }
      }
    }
  }

  HALFSTEP_LOOPS void round_tile(const Tile& tile, i64 row, int count, i64 column) const {
    for_each_vector(column, std::min(columns, column + kTileColumns), [&](auto lanes) {
      const Floats shift = bias.empty() ? Floats{} : right.rounded(lanes.load(bias.data()));
      for (int i = 0; i < count; ++i) {
        Out* const to = out + (row + i) * columns;
        const Floats sum = tile[i][lanes.at != column] + shift;
        lanes.store(to, adds_to_out ? sum + lanes.load(to) : sum);
      }
    });
  }
};

// out = left @ right + bias, or that is added to out. Each operand is a list of contiguous pieces,
// stacked before any transposing. No side is empty. All have the left's dtype, except that either
// the right and the biases, or out, may be fp32. `in_pairs` says that the CPU has AVX512-BF16.
void product(Team team, const Arrays& left, bool left_transposed, const Arrays& right,
             bool right_transposed, const Arrays& biases, Array out, bool adds_to_out, i64 depth,
             i64 columns, bool in_pairs) {
  const auto run = [&](auto paired, auto type, auto right_type, auto out_type) {
    using Right = decltype(right_type);
    using Out = decltype(out_type);
    const i64 rows = out.size / columns;
    std::vector<Right> bias;
    for (const Array& part : biases)
      bias.insert(bias.end(), part.as<Right>(), part.as<Right>() + part.size);
    Product<decltype(type), Right, Out, paired>{{left, left_transposed ? rows : depth},
                                                {right, right_transposed ? depth : columns},
                                                left_transposed,
                                                right_transposed,
                                                std::move(bias),
                                                out.as<Out>(),
                                                adds_to_out,
                                                rows,
                                                pieces(depth, paired ? 2 : 1),
                                                columns}
        .run(team.sized_for(out.size * depth / 32));
  };
  if (!adds_to_out) prefer_huge_pages(out);
  const auto run_in = [&](auto paired, auto type) {
    if (right[0].dtype == Dtype::kFloat) return run(paired, type, float{}, type);
    out.dtype == Dtype::kFloat ? run(paired, type, type, float{}) : run(paired, type, type, type);
  };
  if (left[0].dtype == Dtype::kHalf) return run_in(std::false_type{}, half{});
  if (in_pairs) return run_in(std::bool_constant<kLanes == 16>{}, bfloat16{});
  run_in(std::false_type{}, bfloat16{});
}
HALFSTEP_KERNEL(models, product);

}  // namespace
}  // namespace halfstep::models
