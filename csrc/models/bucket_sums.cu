// The gradient of disentangled attention's terms, [2 * heads, sequences, length, columns]. A thread
// sums the scores of one query, or of one key, whose distances are in one bucket.
#include "common/numeric.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    bucket_sums(const GRID_CONSTANT Params params) {
  const i64 at = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (at >= 2 * params.rows * params.columns) return;
  const int column = at % params.columns, length = params.length;
  const bool is_key = at / params.columns >= params.rows;
  const i64 row = at / params.columns - (is_key ? params.rows : 0);
  const int own = row % length, first = params.runs[2 * column],
            count = params.runs[2 * column + 1];

  // A query's scores are a row of its matrix, and a key's a column.
  const Element* scores =
      params.grad_scores + (row - own) * length + own * i64(is_key ? 1 : length);
  const int begin = is_key ? own - (first + count - 1) : own + first;
  float sum = 0.0f;
#pragma unroll 1
  for (int other = max(begin, 0); other < min(begin + count, length); ++other) {
    sum += widen(scores[other * i64(is_key ? length : 1)]);
  }
  params.output[at] = round_to<Element>(sum);
}
