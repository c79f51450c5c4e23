// output[i] = input[index[i]], or zeros where that index is negative. A warp copies a row, as
// 16-bit units whatever its dtype.
#include "common/reduce.cuh"
#include "common/vector.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    take_rows(const GRID_CONSTANT Params params) {
  const i64 row = i64(blockIdx.x) * (kThreads / kWarpThreads) + threadIdx.x / kWarpThreads;
  if (row >= params.rows) return;
  const i64 source = params.index[row];
  constexpr int kInFlight = 4, kStep = kWarpThreads * kVector;
  for (i64 first = threadIdx.x % kWarpThreads * kVector; first < params.width;
       first += kInFlight * kStep) {
    Packed<half, kVector> held[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 column = first + i * kStep;
      if (source >= 0 && column < params.width) {
        held[i] = load<kVector>(params.input + source * params.width + column);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const i64 column = first + i * kStep;
      if (column >= params.width) break;
      half* to = params.output + row * params.width + column;
      if constexpr (kVector == 1) {
        to->bits = held[i].words[0];
      } else {
        store_16_bytes(to, held[i].words);
      }
    }
  }
}
