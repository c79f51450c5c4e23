// The sums over the rows of one or two matrices. A block takes kColumns columns from top to bottom,
// so no sum passes between blocks.
#include "common/vector.cuh"

constexpr int kColumnThreads = kColumns / kVector;
constexpr int kRowThreads = kThreads / kColumnThreads;
constexpr int kInFlight = 8;

extern "C" __global__ void __launch_bounds__(kThreads)
    column_sums(const GRID_CONSTANT Params params) {
  const bool is_first = blockIdx.x < params.first_blocks;
  const Element* matrix = is_first ? params.first : params.second;
  const i64 width = is_first ? params.first_width : params.second_width;
  const i64 start = i64(is_first ? blockIdx.x : blockIdx.x - params.first_blocks) * kColumns;
  const int own_row = threadIdx.x / kColumnThreads, own = threadIdx.x % kColumnThreads * kVector;

  float sums[kVector] = {};
  const i64 rows = start + own < width ? params.rows : 0;
  for (i64 first = own_row; first < rows; first += kInFlight * kRowThreads) {
    Packed<Element, kVector> held[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 row = first + i * kRowThreads;
      if (row < rows) held[i] = load<kVector>(matrix + row * width + start + own);
    }
#pragma unroll
    for (int j = 0; j < kVector; ++j) {
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sum += held[i][j];
      sums[j] += sum;
    }
  }

  __shared__ float partial[kRowThreads][kColumns + 1];
#pragma unroll
  for (int j = 0; j < kVector; ++j) partial[own_row][own + j] = sums[j];
  __syncthreads();
  if (threadIdx.x >= kColumns || start + threadIdx.x >= width) return;
  float total = 0.0f;
#pragma unroll 8
  for (int row = 0; row < kRowThreads; ++row) total += partial[row][threadIdx.x];
  Sum* result = is_first ? params.first_sums : params.second_sums;
  result[start + threadIdx.x] = round_to<Sum>(total);
}
