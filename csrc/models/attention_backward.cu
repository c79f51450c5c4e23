// The gradients of Q, K, V and the bias. The weights are worked out again from the log-sum-exps.
// Each group of threads also owns some keys, and sums their gradients over all queries in its
// registers. `grad_bias` is null, or [sequences, heads, bias_width]: each block's own sums.
// With kDisentangled it is like `bias`.
#include "models/attention.cuh"

constexpr int kGroupKeys = kMostKeys / kTile;

// Adds the transposed weights times a tile's rows.
__forceinline__ void add_to_keys(const Task& task, Sums (&sums)[kGroupKeys], const Weights* weights,
                                 const Head* rows, int count) {
#pragma unroll 1
  for (int row = 0; row < count; ++row) {
#pragma unroll
    for (int own = 0; own < kGroupKeys; ++own) {
      const int key = own * kTile + task.slot;
      if (key < task.keys) task.add_multiple(sums[own], weights[row][key], rows[row]);
    }
  }
}

// Calls visit(sum, distance) for this thread's entries among the block's sums for the bias.
template <class Visit>
__forceinline__ void for_own_entries(const Params& params, Visit visit) {
  float* sums = params.grad_bias + i64(blockIdx.x) * params.bias_width;
#pragma unroll 1
  for (int at = threadIdx.x; at < params.bias_width; at += kThreads) {
    visit(sums[at], at - params.bias_width / 2);
  }
}

// Each query has at most one key at an entry's distance. The keys' positions ascend.
__forceinline__ void add_to_bias(const Task& task, const Weights* grad_scores,
                                 const int* of_queries, int count, const int* of_keys) {
  const int least = of_keys[0], most = of_keys[task.keys - 1];
  for_own_entries(task.params, [&](float& sum, int distance) {
    float added = 0.0f;
#pragma unroll 1
    for (int row = 0; row < count; ++row) {
      const int wanted = of_queries[row] + distance;
      if (wanted < least || wanted > most) continue;
      int key = 0;
#pragma unroll
      for (int step = kMostKeys / 2; step > 0; step /= 2) {
        if (key + step < task.keys && of_keys[key + step] <= wanted) key += step;
      }
      if (of_keys[key] == wanted) added += grad_scores[row][key];
    }
    if (added != 0.0f) sum += added;
  });
}

__forceinline__ void clear_terms(const Task& task) {
  float *of_queries = task.params.grad_bias + task.terms_at(0, 0),
        *of_keys = task.params.grad_bias + task.terms_at(1, 0);
#pragma unroll 1
  for (int at = threadIdx.x; at < task.rows * task.params.bias_width; at += kThreads) {
    of_queries[at] = of_keys[at] = 0.0f;
  }
}

// Adds a tile's first `count` rows, which are real. Along a row or a column, the scores that share
// a bucket are adjacent. The thread that has the first of them adds them all, so none races.
__forceinline__ void add_to_terms(const Task& task, const Weights* grad_scores, int first,
                                  int count, const int* positions) {
  const Params& params = task.params;
  const auto bucket = [&](int row, int key) {
    return task.bucket(positions[key] - positions[first + row]);
  };
  const int keys = task.real_keys;
#pragma unroll 1
  for (int at = threadIdx.x; at < count * keys; at += kThreads) {
    const int row = at / keys, key = at % keys, column = bucket(row, key);
    if (key == 0 || bucket(row, key - 1) != column) {
      float sum = 0.0f;
#pragma unroll 1
      for (int i = key; i < keys && bucket(row, i) == column; ++i) sum += grad_scores[row][i];
      params.grad_bias[task.terms_at(0, first + row) + column] = sum * params.scale;
    }
    if (row == 0 || bucket(row - 1, key) != column) {
      float sum = 0.0f;
#pragma unroll 1
      for (int i = row; i < count && bucket(i, key) == column; ++i) sum += grad_scores[i][key];
      params.grad_bias[task.terms_at(1, key) + column] += sum * params.scale;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward(const GRID_CONSTANT Params params) {
  __shared__ Keys shared;
  __shared__ Head q[kTile], grad[kTile];
  __shared__ int positions[kTile];
  __shared__ Weights exchanged[kTile];  // the weights, and then the scores' gradients
  Task task(params, params.kv_heads);
  task.fetch_keys(shared);
  const bool sums_table = !kDisentangled && params.grad_bias;
  if constexpr (kDisentangled) clear_terms(task);
  if (sums_table) for_own_entries(params, [](float& sum, int) { sum = 0.0f; });

  Sums grad_k[kGroupKeys] = {}, grad_v[kGroupKeys] = {};
  const int last_head = task.head + params.heads / params.kv_heads - 1;
  for (int first = 0; first < task.rows;) {
    const int count = min(kTile, task.rows - first);
    task.start_tile(first);
    task.fetch(q, params.q + task.query_at(first), params.q_width, count);
    task.fetch(grad, params.grad + task.output_at(first), task.width, count);
    if (sums_table && int(threadIdx.x) < count) {
      positions[threadIdx.x] = task.position(first + threadIdx.x);
    }
    __syncthreads();

    const int row = first + task.slot, keys = row < task.rows ? task.keys : 0;
    float weights[kOwnKeys] = {}, grad_weights[kOwnKeys] = {}, log_sum = 0.0f, sums[2] = {};
    u32 visible = 0;
    if (keys) {
      log_sum = params.log_sums[task.entry(row)];
      visible = task.add_scores(weights, row, q[task.slot], shared);
      task.add_dots(grad_weights, grad[task.slot], 1.0f, shared.v);
    }
    const u32 kept = task.draw_kept(row, keys);
    task.for_own_keys(keys, [&](int own, int key) {
      const float factor = kept >> own & 1 ? params.keep_scale : 0.0f;
      weights[own] = visible >> own & 1 ? exp_of(weights[own] - log_sum) : 0.0f;
      grad_weights[own] *= factor;
      sums[0] = fmaf(weights[own], grad_weights[own], sums[0]), sums[1] += weights[own];
      exchanged[task.slot][key] = weights[own] * factor;
    });
    // The weights' sum differs from 1 by the rounding of the log-sum-exp, which for large scores
    // would swamp the gradient of a weight near 1.
    reduce<kGroup>(sums, Add());
    const float mean = sums[0] / (sums[1] == 0.0f ? 1.0f : sums[1]);
    __syncthreads();
    add_to_keys(task, grad_v, exchanged, grad, count);
    __syncthreads();

    const bool is_constant = kDisentangled && row >= task.real_keys;
    task.for_own_keys(keys, [&](int own, int key) {
      exchanged[task.slot][key] = is_constant ? 0.0f : weights[own] * (grad_weights[own] - mean);
    });
    __syncthreads();
    add_to_keys(task, grad_k, exchanged, q, count);
    if (keys) {
      Element* grad_q = params.grad_q + task.query_at(row);
      task.write_mixture(grad_q, exchanged[task.slot], shared.k, params.scale);
    }
    if (sums_table) add_to_bias(task, exchanged, positions, count, shared.positions);
    if constexpr (kDisentangled) {
      add_to_terms(task, exchanged, first, min(count, task.real_keys - first), shared.positions);
    }
    __syncthreads();
    first += kTile;
    if (!kDisentangled && first >= task.rows && task.head < last_head) first = 0, ++task.head;
  }

  // The sums of rows that are not keys are still zero.
#pragma unroll
  for (int own = 0; own < kGroupKeys; ++own) {
    const int row = own * kTile + task.slot;
    if (row >= task.key_rows) break;
    task.write(params.grad_kv + task.key_at(row), grad_k[own], params.scale);
    task.write(params.grad_kv + task.value_at(row), grad_v[own], 1.0f);
  }
#pragma unroll 1
  for (int row = kMostKeys + task.slot; row < task.key_rows; row += kTile) {
    const Sums zeros = {};
    task.write(params.grad_kv + task.key_at(row), zeros, 1.0f);
    task.write(params.grad_kv + task.value_at(row), zeros, 1.0f);
  }
}
