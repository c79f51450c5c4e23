// dropout(softmax(Q K^T * scale + bias)) V, and the log-sum-exp of each query's scores.
#include "models/attention.cuh"

// Left to itself, which 0 means, the compiler spills the terms' addresses in order to fit more.
constexpr int kLeastBlocks = kDisentangled ? 512 / kThreads : 0;

extern "C" __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    attention_forward(const GRID_CONSTANT Params params) {
  __shared__ Keys shared;
  __shared__ Head q[kTile];
  __shared__ Weights weights[kTile];
  Task task(params, params.heads);
  task.fetch_keys(shared);

  for (int first = 0; first < task.rows; first += kTile) {
    task.start_tile(first);
    task.fetch(q, params.q + task.query_at(first), params.q_width, min(kTile, task.rows - first));
    __syncthreads();

    // A group past the last row has no keys, and only keeps the others company.
    const int row = first + task.slot, keys = row < task.rows ? task.keys : 0;
    float scores[kOwnKeys] = {}, largest = -infinity(), sum = 0.0f;
    const u32 visible = keys ? task.add_scores(scores, row, q[task.slot], shared) : 0;
    task.for_own_keys(keys, [&](int own, int) {
      if (visible >> own & 1) largest = fmaxf(largest, scores[own]);
    });
    largest = reduce<kGroup>(largest, Max());
    const u32 kept = task.draw_kept(row, keys);
    task.for_own_keys(keys, [&](int own, int key) {
      const float weight = visible >> own & 1 ? exp_of(scores[own] - largest) : 0.0f;
      sum += weight;
      weights[task.slot][key] = kept >> own & 1 ? weight : 0.0f;
    });
    sum = reduce<kGroup>(sum, Add());
    __syncthreads();

    if (keys) {
      if (sum == 0.0f) largest = 0.0f, sum = 1.0f;  // no key is visible, so all weights are zero
      Element* output = params.output + task.output_at(row);
      task.write_mixture(output, weights[task.slot], shared.v, params.keep_scale / sum);
      if (task.lane == 0) params.log_sums[task.entry(row)] = largest + logf(sum);
    }
  }
}
