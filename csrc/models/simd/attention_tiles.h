// The fp32 matrices that attention works on in scratch memory: copies in and out, and products.
// Their rows are padded to whole vectors.
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/simd/loops.h"
#include "common/simd/memory.h"
#include "common/simd/transpose.h"

namespace halfstep::models::attention {

using Matrix = Scratch<float>;

// Six rows of this many sums fill three quarters of the vector registers.
constexpr int kPanelVectors = kLanes == 16 || kLanes == 4 ? 4 : 2;

// A head's rows lie too far apart for the CPU to fetch them ahead by itself.
constexpr i64 kRowsAhead = 12;

inline i64 vectors_in(i64 elements) { return (elements + kLanes - 1) / kLanes; }

template <class T>
HALFSTEP_LOOPS void widen_rows(const T* from, i64 stride, i64 rows, i64 width, float factor,
                               const Matrix& to) {
  for (i64 row = 0; row < rows; ++row) {
    float* target = to[row];
    for_each_vector(0, width, [&](auto lanes) {
      prefetch(from, (row + kRowsAhead) * stride + lanes.at);
      store(target + lanes.at, lanes.load(from + row * stride) * factor);
    });
  }
}

// Row i is multiplied by factors[i * factor_step].
template <class T>
HALFSTEP_LOOPS void round_rows(const Matrix& from, i64 rows, i64 width, const float* factors,
                               i64 factor_step, T* to, i64 stride) {
  for (i64 row = 0; row < rows; ++row) {
    const float *source = from[row], factor = factors[row * factor_step];
    for_each_vector(0, width, [&](auto lanes) {
      prefetch(to, (row + kRowsAhead) * stride + lanes.at);
      lanes.store(to + row * stride, load(source + lanes.at) * factor);
    });
  }
}

// Both matrices have room for whole squares of vectors. The rows that fill the last become zeros.
HALFSTEP_LOOPS inline void transpose_rows(const Matrix& from, i64 rows, i64 width,
                                          const Matrix& to) {
  const i64 from_stride = from.stride(), to_stride = to.stride();
  std::fill(from[rows], from[vectors_in(rows) * kLanes], 0.0f);
  for (i64 row = 0; row < rows; row += kLanes) {
    for (i64 column = 0; column < width; column += kLanes) {
      const float* source = from[row] + column;
      float* target = to[column] + row;
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(source + i * from_stride);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(target + i * to_stride, square[i]);
    }
  }
}

// A matrix from one of its rows on.
struct Tail {
  float* data;
  i64 stride;

  Tail(const Matrix& matrix, i64 row = 0) : data(matrix[row]), stride(matrix.stride()) {}
};

// The left factor of a product, which is read an element at a time and so may be transposed.
struct Left {
  const float* data;
  i64 row_step, depth_step;
};

inline Left as_is(Tail matrix) { return {matrix.data, matrix.stride, 1}; }
inline Left transposed(Tail matrix) { return {matrix.data, 1, matrix.stride}; }

// kRows rows and kVectors vectors of a product, summed in registers.
template <int kRows, int kVectors>
inline void multiply_rows(Left left, const float* right, i64 right_stride, float* result,
                          i64 result_stride, i64 depth, bool adds) {
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) prefetch(result, i * result_stride);
  const float* from = left.data;
#pragma GCC unroll 2
  for (i64 step = 0; step < depth; ++step, from += left.depth_step, right += right_stride) {
    Floats columns[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) columns[j] = load(right + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Floats factor = broadcast(from[i * left.row_step]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(factor, columns[j], sums[i][j]);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i, result += result_stride) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      store(result + j * kLanes, adds ? load(result + j * kLanes) + sums[i][j] : sums[i][j]);
    }
  }
}

// All rows of kVectors columns of vectors.
template <int kVectors>
HALFSTEP_LOOPS void multiply_panel(Left left, const float* right, i64 right_stride, float* result,
                                   i64 result_stride, i64 rows, i64 depth, bool adds) {
  const auto take = [&](auto count) {
    constexpr int kRows = decltype(count)::value;
    multiply_rows<kRows, kVectors>(left, right, right_stride, result, result_stride, depth, adds);
    left.data += kRows * left.row_step, result += kRows * result_stride, rows -= kRows;
  };
  // Two rows have too few sums to hide the latency, so eight are taken as four and four.
  if constexpr (kVectors <= kPanelVectors) {
    while (rows >= 6 && rows != 8) take(std::integral_constant<int, 6>{});
  }
  while (rows >= 4) take(std::integral_constant<int, 4>{});
  if (rows >= 2) take(std::integral_constant<int, 2>{});
  if (rows) take(std::integral_constant<int, 1>{});
}

struct Sizes {
  i64 rows, depth, columns;
};

// result = left @ right, or result += left @ right.
inline void multiply(Left left, Tail right, Tail result, Sizes sizes, bool adds = false) {
  constexpr i64 kDepth = 128;  // so that a panel of `right` stays in the first cache
  constexpr decltype(&multiply_panel<1>) kPanels[] = {
      multiply_panel<1>, multiply_panel<2>, multiply_panel<3>, multiply_panel<kPanelVectors>};
  for (i64 at = 0; at < sizes.depth; at += kDepth) {
    const Left part = {left.data + at * left.depth_step, left.row_step, left.depth_step};
    for (i64 column = 0, vectors; column < sizes.columns; column += vectors * kLanes) {
      const i64 remaining = vectors_in(sizes.columns - column);
      vectors = remaining <= 3 ? remaining : kPanelVectors;  // a last vector alone would be slow
      kPanels[vectors - 1](part, right.data + at * right.stride + column, right.stride,
                           result.data + column, result.stride, sizes.rows,
                           std::min(kDepth, sizes.depth - at), adds || at > 0);
    }
  }
}

}  // namespace halfstep::models::attention
