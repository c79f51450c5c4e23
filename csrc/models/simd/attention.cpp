// Attention on packed sequences. A task widens its keys and values once, and then takes the queries
// a block at a time. A block passes twice over the keys that it can see, a tile at a time: the
// second pass needs each query's largest score in forward, and its mean gradient in backward.
#include <cmath>
#include <utility>

#include "common/simd/kernel.h"
#include "models/simd/attention_groups.h"

namespace halfstep::models::attention {
namespace {

// A block of rows, and its transpose.
struct BothWays {
  Matrix rows, columns;

  explicit BothWays(i64 size)
      : rows(kBlockQueries, size), columns(vectors_in(size) * kLanes, kBlockQueries) {}

  void fill(Rows from, i64 count, i64 size, float factor) const {
    from.widen(count, size, factor, rows);
    transpose_rows(rows, count, size, columns);
  }
};

// One thread's scratch memory for forward.
struct Workspace {
  Matrix k, v, scores, result;
  BothWays q;
  Table bias;
  mutable i64 group = -1;  // whose keys and values these are

  Workspace(const Operands& operands, i64 longest)
      : k(longest, operands.size),
        v(longest, operands.size),
        scores(longest, kBlockQueries),
        result(kBlockQueries, operands.size),
        q(operands.size),
        bias(operands.table_width()) {}

  void take_keys(const Task& task) const {
    if (std::exchange(group, task.group()) == task.group()) return;
    task.keys_in(task.kv).widen(task.keys, task.size, 1, k);
    task.values_in(task.kv).widen(task.keys, task.size, 1, v);
    if (task.table_width()) bias.copy_from(task.bias.row<float>(task.head, task.bias_width));
  }

  void take_queries(const Task& task, Block block) const {
    q.fill(task.queries_in(task.q).from(block.first_query), block.queries, task.size, task.scale);
  }

  void score(const Task& task, Block tile, i64 at) const {
    multiply(as_is({k, tile.first_key}), q.columns, {scores, at},
             {tile.keys, task.size, tile.queries});
    if (task.table_width()) bias.add_to(scores[at], task.window.positions, tile);
    if (task.buckets) task.terms_in(task.bias).add_to(scores[at], tile);
    if (task.window.positions) hide_outside(task.window, tile, scores[at]);
  }
};

struct BackwardWorkspace : Workspace {
  Matrix grad_k, grad_v, grad_weights;
  Matrix factor;  // a tile's weights after dropout, and later its scores' gradients
  BothWays grad;
  Table grad_bias;

  BackwardWorkspace(const Operands& operands, i64 longest)
      : Workspace(operands, longest),
        grad_k(longest, operands.size),
        grad_v(longest, operands.size),
        grad_weights(longest, kBlockQueries),
        factor(kTileKeys, kBlockQueries),
        grad(operands.size),
        grad_bias(operands.table_width()) {}
};

Dropout dropout_of(Array seed, int threshold, float scale) {
  if (!seed) return {false, Philox(0), 0, 1};
  return {true, Philox(*seed.as<i64>()), threshold, scale};
}

void attention_forward(Team team, Array q, Array kv, Array bias, Array spans, Array key_spans,
                       Array positions, Array buckets, Array seed, Array output, Array log_sums,
                       i64 heads, i64 kv_heads, i64 size, i64 q_width, i64 kv_width, i64 bias_width,
                       i64 term_rows, float scale, int before, int after, int keep_threshold,
                       float keep_scale) {
  const Operands operands = {q,          kv,        bias,     spans,  key_spans, positions,
                             buckets,    heads,     kv_heads, size,   q_width,   kv_width,
                             bias_width, term_rows, scale,    before, after};
  const Dropout dropout = dropout_of(seed, keep_threshold, keep_scale);
  for_each_task<Workspace>(team, operands, [&](const Task& task, const Workspace& space) {
    space.take_keys(task);
    for (i64 row = 0, queries; row < task.rows; row += queries) {
      const Block block = task.block(row);
      queries = block.queries;
      alignas(Floats) float largest[kBlockQueries], sums[kBlockQueries] = {};
      std::fill_n(largest, kBlockQueries, -std::numeric_limits<float>::infinity());
      space.take_queries(task, block);
      block.for_each_tile([&](Block tile, i64 at) {
        space.score(task, tile, at);
        raise_largest(space.scores[at], tile, largest);
      });
      block.for_each_tile([&](Block tile, i64 at) {
        exponentiate(space.scores[at], dropout, tile, largest, sums);
        multiply(transposed({space.scores, at}), {space.v, tile.first_key}, space.result,
                 {tile.queries, tile.keys, size}, at > 0);
      });

      float factors[kBlockQueries];
      for (i64 query = 0; query < block.queries; ++query) {
        const bool sees_none = largest[query] == kHidden && !std::isnan(sums[query]);
        const float log_sum = largest[query] + std::log(sums[query]);
        log_sums.as<float>()[task.entry(row + query)] = sees_none ? 0 : log_sum;
        factors[query] = sees_none ? 0 : dropout.scale / sums[query];
      }
      task.outputs_in(output).from(row).assign(space.result, block.queries, size, factors, 1);
    }
  });
}
HALFSTEP_KERNEL(models, attention_forward);

// `grad_bias` is None, or [sequences, heads, bias_width]: each task's own sums. With `buckets` it
// is like `bias`.
void attention_backward(Team team, Array q, Array kv, Array bias, Array spans, Array key_spans,
                        Array positions, Array buckets, Array seed, Array log_sums, Array grad,
                        Array grad_q, Array grad_kv, Array grad_bias, i64 heads, i64 kv_heads,
                        i64 size, i64 q_width, i64 kv_width, i64 bias_width, i64 term_rows,
                        float scale, int before, int after, int keep_threshold, float keep_scale) {
  const Operands operands = {q,          kv,        bias,     spans,  key_spans, positions,
                             buckets,    heads,     kv_heads, size,   q_width,   kv_width,
                             bias_width, term_rows, scale,    before, after};
  const Dropout dropout = dropout_of(seed, keep_threshold, keep_scale);
  const bool sums_table = grad_bias && !buckets;
  GroupSums group_sums(operands);
  const auto work = [&](const Task& task, const BackwardWorkspace& space) {
    // With no window, the first block writes the sums of all keys.
    const i64 overwritten = task.window.positions || !task.rows ? 0 : task.keys;
    std::fill(space.grad_k[overwritten], space.grad_k[task.key_rows], 0.0f);
    std::fill(space.grad_v[overwritten], space.grad_v[task.key_rows], 0.0f);
    if (sums_table) space.grad_bias.clear();
    if (buckets) task.terms_in(grad_bias).clear(task.rows);
    space.take_keys(task);
    for (i64 row = 0, queries; row < task.rows; row += queries) {
      const Block block = task.block(row);
      queries = block.queries;
      const bool adds = row > 0 || !overwritten;
      alignas(Floats) float own_log_sums[kBlockQueries] = {};
      Means means;
      for (i64 query = 0; query < queries; ++query) {
        own_log_sums[query] = log_sums.as<float>()[task.entry(row + query)];
      }
      space.take_queries(task, block);
      space.grad.fill(task.outputs_in(grad).from(row), queries, size, 1);
      block.for_each_tile([&](Block tile, i64 at) {
        space.score(task, tile, at);
        multiply(as_is({space.v, tile.first_key}), space.grad.columns, {space.grad_weights, at},
                 {tile.keys, size, queries});
        recompute_weights(space.scores[at], space.grad_weights[at], space.factor[0], dropout, tile,
                          own_log_sums, means);
        multiply(as_is(space.factor), space.grad.rows, {space.grad_v, tile.first_key},
                 {tile.keys, queries, size}, adds);
      });
      block.for_each_tile([&](Block tile, i64 at) {
        differentiate(space.scores[at], space.grad_weights[at], tile, means, space.factor[0]);
        if (sums_table) space.grad_bias.add(space.factor[0], task.window.positions, tile);
        if (buckets) task.terms_in(grad_bias).add(space.factor[0], tile);
        multiply(as_is(space.factor), space.q.rows, {space.grad_k, tile.first_key},
                 {tile.keys, queries, size}, adds);
        multiply(transposed(space.factor), {space.k, tile.first_key}, space.result,
                 {queries, tile.keys, size}, at > 0);
      });
      task.queries_in(grad_q).from(row).assign(space.result, queries, size, scale);
    }
    if (group_sums.add(task, space.grad_k, space.grad_v)) {
      task.keys_in(grad_kv).assign(space.grad_k, task.key_rows, size);
      task.values_in(grad_kv).assign(space.grad_v, task.key_rows, size);
    }
    if (sums_table) space.grad_bias.copy_to(grad_bias.row<float>(task.number, bias_width));
  };
  for_each_task<BackwardWorkspace>(team, operands, work);
}
HALFSTEP_KERNEL(models, attention_backward);

}  // namespace
}  // namespace halfstep::models::attention
