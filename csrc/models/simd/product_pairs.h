// AVX512-BF16 multiplies twice as many values as fp32 does: each lane holds two steps of the sum,
// in bfloat16. These read a matrix as such pairs, whose bits the panels then carry as floats.
//
// The instructions are written in assembly, so that one build serves CPUs with and without them.
// The forms in C++ are what the tests run on any other CPU.
#pragma once

#include "models/simd/product_panels.h"

namespace halfstep::models {

// Adds the products of both halves of each lane. The instruction takes subnormals as zero.
inline Floats add_pair_products(Floats a, Floats b, Floats sums) {
#ifdef __AVX512F__
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  sums = multiply_add(Floats(Words(a) & 0xffff0000), Floats(Words(b) & 0xffff0000), sums);
  return multiply_add(Floats(Words(a) << 16), Floats(Words(b) << 16), sums);
#endif
}

// 2 * kLanes neighbours.
inline Floats load_pairs(const bfloat16* from) { return read<Floats>(from); }

inline Floats load_pairs(const float* from) {
#ifdef __AVX512F__
  Floats pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(load(from)), "v"(load(from + kLanes)));
  return pairs;
#else
  bfloat16 rounded[2 * kLanes];
  store(rounded, load(from)), store(rounded + kLanes, load(from + kLanes));
  return load_pairs(rounded);
#endif
}

// Row i holds rows 2i and 2i + 1 of the matrix.
template <class Stored>
struct PairedRows {
  const Stack<bfloat16, Stored>& matrix;

  Floats load(i64 row, i64 column) const {
    const Floats first = matrix.load(2 * row, column), second = matrix.load(2 * row + 1, column);
    return Floats(Words(first) >> 16 | Words(second));
  }

  void prefetch(i64 row, i64 column, int count) const {
    matrix.prefetch(2 * row, column, count), matrix.prefetch(2 * row + 1, column, count);
  }
};

// Column i holds columns 2i and 2i + 1.
template <class Stored>
struct PairedColumns {
  const Stack<bfloat16, Stored>& matrix;

  Floats load(i64 row, i64 column) const {
    const i64 left = matrix.width - 2 * column;
    if (row >= i64(matrix.rows.size()) || left <= 0) return Floats{};
    const Stored* const from = matrix.rows[row] + 2 * column;
    return left >= 2 * kLanes ? load_pairs(from) : load_last(from, left);
  }

  void prefetch(i64 row, i64 column) const { matrix.prefetch(row, 2 * column, 2 * kLanes); }

 private:
  __attribute__((noinline)) static Floats load_last(const Stored* from, i64 count) {
    Stored padded[2 * kLanes] = {};
    std::memcpy(padded, from, count * sizeof(Stored));
    return load_pairs(padded);
  }
};

}  // namespace halfstep::models
