// Widens a block of a 16-bit matrix into the panels that the product's inner loop reads.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "common/simd/loops.h"
#include "common/simd/memory.h"
#include "common/simd/tiles.h"
#include "common/simd/transpose.h"

namespace halfstep::models {

// Contiguous matrices of one width, taken as if they were stacked. They are read as if they had
// been rounded to T.
template <class T, class Stored = T>
struct Stack {
  std::vector<const Stored*> rows;
  i64 width;

  Stack(const Arrays& matrices, i64 width) : width(width) {
    for (const Array& matrix : matrices) {
      for (i64 at = 0; at < matrix.size; at += width) rows.push_back(matrix.as<Stored>() + at);
    }
  }

  static Floats rounded(Floats stored) {
    return std::is_same_v<T, Stored> ? stored : rounded_to<T>(stored);
  }

  // Zeros lie past the last row and the last column.
  Floats load(i64 row, i64 column) const {
    if (row >= i64(rows.size()) || column >= width) return Floats{};
    if (column + kLanes <= width) return rounded(halfstep::load(rows[row] + column));
    return rounded(FirstLanes{column, int(width - column)}.load(rows[row]));
  }

  void prefetch(i64 row, i64 column, int count = 1) const {
    if (row >= i64(rows.size())) return;
    for (int at = 0; at < count; at += kCacheLine / sizeof(Stored))
      halfstep::prefetch(rows[row], column + at);
  }
};

// The floats from one panel to the next. The room at the end takes what whole vectors overshoot.
constexpr i64 panel_size(int breadth, i64 depth) { return breadth * ((depth + 15) / 16 * 16) + 16; }

// A panel holds kBreadth of the result's rows or columns: for each step of the sum in turn, their
// kBreadth factors. This fills the panels for `lines` of the result and `steps` of the sum, from a
// source in which each step is a row.
template <int kBreadth, class Source>
HALFSTEP_LOOPS void fill_panels(const Source& source, Range lines, Range steps, float* panels) {
  constexpr i64 kRowsAhead = 8;
  const i64 size = panel_size(kBreadth, steps.end - steps.begin);
  for (i64 step = steps.begin; step < steps.end; ++step, panels += kBreadth) {
    float* to = panels;
    for (i64 line = lines.begin; line < lines.end; line += kBreadth, to += size) {
      source.prefetch(step + kRowsAhead, line, kBreadth);
#pragma GCC unroll 4
      for (int at = 0; at < kBreadth; at += kLanes) store(to + at, source.load(step, line + at));
    }
  }
}

// The same, from a source in which each step is a column.
template <int kBreadth, class Source>
HALFSTEP_LOOPS void fill_panels_transposing(const Source& source, Range lines, Range steps,
                                            float* panels) {
  static_assert(kBreadth < kLanes || kBreadth % kLanes == 0, "no store may spoil an earlier one");
  const i64 size = panel_size(kBreadth, steps.end - steps.begin);
  for (i64 first = lines.begin; first < lines.end; first += kBreadth, panels += size) {
    for (int at = 0; at < kBreadth; at += kLanes) {
      for (i64 step = steps.begin; step < steps.end; step += kLanes) {
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = i < kBreadth ? source.load(first + at + i, step) : Floats{};
          if (i < kBreadth) source.prefetch(first + at + i + std::min(kBreadth, kLanes), step);
        }
        transpose(square);
        float* to = panels + (step - steps.begin) * kBreadth + at;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(to + i * kBreadth, square[i]);
      }
    }
  }
}

}  // namespace halfstep::models
