// What both directions of attention on short sequences share. A block takes one head of one
// sequence, or in backward all heads that share their keys. The keys and values stay in shared
// memory, and the queries pass through in tiles.
// A group of adjacent threads shares a query: each has some of the keys, and a piece of the head.
#pragma once

#include "common/dropout.cuh"
#include "common/reduce.cuh"
#include "common/values.h"
#include "common/vector.cuh"

constexpr int kPieceSize = 16 / sizeof(Element);
constexpr int kGroup = kMostHeadSize / kPieceSize;
constexpr int kTile = kThreads / kGroup;
constexpr int kOwnKeys = kMostKeys / kGroup;

// Sixteen bytes of a head.
struct __align__(16) Piece : Packed<Element, kPieceSize> {};

// The padding puts the rows that are read together in different banks.
using Head = Piece[kGroup + 1];
using Weights = float[kMostKeys + 8];

struct Keys {
  Head k[kMostKeys], v[kMostKeys];
  int positions[kMostKeys];
};

// One thread's sums for its piece of a head.
using Sums = float[kPieceSize];

// A row of `q` starts with a query, and a row of `kv` ends with a key and a value. For
// self-attention they are one tensor, whose rows have three parts.
// With kDisentangled, `bias` is [2 * heads, term_rows, bias_width]: the queries' terms and the
// keys', by the bucket of their distance. A row that is padding then gives every row the same
// score.
struct Task {
  const Params& params;
  int head, kv_head, rows, key_rows, real_keys, keys, pieces;
  int slot, lane;  // this thread's group, and its place in that
  i64 first_row, first_key_row, width;

  // Each sequence has so many blocks. `head` is the first of this block's.
  __forceinline__ Task(const Params& params, int blocks) : params(params) {
    const i64 span = i64(blockIdx.x / blocks) * 3;
    first_row = params.spans[span], rows = params.spans[span + 1];
    first_key_row = params.key_spans[span], key_rows = params.key_spans[span + 1];
    real_keys = params.key_spans[span + 2], keys = kDisentangled ? key_rows : real_keys;
    head = blockIdx.x % blocks * (params.heads / blocks);
    kv_head = head / (params.heads / params.kv_heads);
    width = i64(params.heads) * params.head_size;
    pieces = (params.head_size + kPieceSize - 1) / kPieceSize;
    slot = threadIdx.x / kGroup, lane = threadIdx.x % kGroup;
  }

  // Under causality, a tile of queries that are keys sees none after its own.
  __forceinline__ void start_tile(int first) {
    if (kDisentangled || !params.positions || params.after) return;
    keys = min(first + kTile, real_keys);
  }

  // Where this head starts in a row of a tensor that is laid out like the output, `q` or `kv`.
  __forceinline__ i64 output_at(int row) const {
    return (first_row + row) * width + head * params.head_size;
  }
  __forceinline__ i64 query_at(int row) const {
    return (first_row + row) * params.q_width + head * params.head_size;
  }
  __forceinline__ i64 key_at(int row) const {
    return value_at(row) - params.kv_heads * params.head_size;
  }
  __forceinline__ i64 value_at(int row) const {
    return (first_key_row + row + 1) * params.kv_width -
           (params.kv_heads - kv_head) * params.head_size;
  }

  // Both the mask and the log-sum-exps have an entry for each head of each row.
  __forceinline__ i64 entry(int row) const { return (first_row + row) * params.heads + head; }

  __forceinline__ int position(int row) const { return params.positions[first_row + row]; }

  // Where a row's terms start: side 0 has those for a query, and side 1 those for a key.
  __forceinline__ i64 terms_at(int side, int row) const {
    return (i64(side * params.heads + head) * params.term_rows + first_row + row) *
           params.bias_width;
  }
  __forceinline__ int bucket(int distance) const {
    return params.buckets[distance + params.before];
  }

  __forceinline__ void fetch_keys(Keys& to) const {
    fetch(to.k, params.kv + key_at(0), params.kv_width, keys);
    fetch(to.v, params.kv + value_at(0), params.kv_width, keys);
    static_assert(kThreads >= kMostKeys, "a thread copies one position");
    if (params.positions && int(threadIdx.x) < keys) {
      to.positions[threadIdx.x] = position(threadIdx.x);
    }
  }

  // The whole block copies heads to shared memory. A last piece is filled with zeros.
  __forceinline__ void fetch(Head* to, const Element* from, i64 stride, int count) const {
    if (lane >= pieces) return;
    const int column = lane * kPieceSize;
    for (int row = slot; row < count; row += kTile) {
      const Element* source = from + row * stride + column;
      Piece piece = {};
      if (params.aligned) {
        load_constant_16_bytes(source, piece.words);
      } else {
#pragma unroll
        for (int i = 0; i < kPieceSize; ++i) {
          const u32 bits = column + i < params.head_size ? load<1>(source + i).words[0] : 0;
          piece.words[i * 4 / kPieceSize] |= bits << (i * 128 / kPieceSize % 32);
        }
      }
      to[row][lane] = piece;
    }
  }

  __forceinline__ void write(Element* to, const Sums& sums, float factor) const {
    if (lane >= pieces) return;
    const int column = lane * kPieceSize;
    float values[kPieceSize];
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) values[i] = sums[i] * factor;
    if (params.aligned) return store(to + column, values);
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) {
      if (column + i < params.head_size) to[column + i] = round_to<Element>(values[i]);
    }
  }

  // Calls visit(own, key) for each of this thread's keys below `end`.
  template <class Visit>
  __forceinline__ void for_own_keys(int end, Visit visit) const {
#pragma unroll
    for (int own = 0; own < kOwnKeys; ++own) {
      if (own * kGroup + lane < end) visit(own, own * kGroup + lane);
    }
  }

  // Adds the products of factor * left with this thread's rows of `right`. Scaling first leaves no
  // multiply that the compiler could fuse in one direction only, so both get the very same scores.
  __forceinline__ void add_dots(float (&dots)[kOwnKeys], const Head& left, float factor,
                                const Head* right) const {
#pragma unroll 1
    for (int at = 0; at < pieces; ++at) {
      const Piece piece = left[at];
      float scaled[kPieceSize];
#pragma unroll
      for (int i = 0; i < kPieceSize; ++i) scaled[i] = piece[i] * factor;
      for_own_keys(keys, [&](int own, int key) {
        const Piece other = right[key][at];
#pragma unroll
        for (int i = 0; i < kPieceSize; ++i) dots[own] = fmaf(scaled[i], other[i], dots[own]);
      });
    }
  }

  __forceinline__ void add_multiple(Sums& sums, float weight, const Head& row) const {
    if (lane >= pieces) return;
    const Piece piece = row[lane];
#pragma unroll
    for (int i = 0; i < kPieceSize; ++i) sums[i] = fmaf(weight, piece[i], sums[i]);
  }

  // Writes factor times the weighted sum of the keys' rows.
  __forceinline__ void write_mixture(Element* to, const Weights& weights, const Head* of_keys,
                                     float factor) const {
    Sums sums = {};
#pragma unroll 2
    for (int key = 0; key < keys; ++key) add_multiple(sums, weights[key], of_keys[key]);
    write(to, sums, factor);
  }

  // Adds the row's scores for this thread's keys. Returns a bit for each, set if it is visible.
  __forceinline__ u32 add_scores(float (&scores)[kOwnKeys], int row, const Head& query,
                                 const Keys& shared) const {
    if (kDisentangled && row >= real_keys) return ~0u;
    add_dots(scores, query, params.scale, shared.k);
    if (!params.positions) return ~0u;
    const int from = position(row);
    u32 visible = 0;
    if constexpr (kDisentangled) {
      const float *of_query = params.bias + terms_at(0, row),
                  *of_keys = params.bias + terms_at(1, 0);
      for_own_keys(real_keys, [&](int own, int key) {
        const int column = bucket(shared.positions[key] - from);
        const float terms = of_query[column] + of_keys[key * params.bias_width + column];
        scores[own] = fmaf(terms, params.scale, scores[own]), visible |= 1u << own;
      });
      return visible;
    }
    const i64 centre = i64(head) * params.bias_width + params.bias_width / 2;
    for_own_keys(keys, [&](int own, int key) {
      const int distance = shared.positions[key] - from;
      visible |= u32(-params.before <= distance && distance <= params.after) << own;
      if (params.bias) scores[own] += params.bias[centre + distance];
    });
    return visible;
  }

  // A bit for each of this thread's keys below `end`, set where dropout keeps its weight. Each
  // thread draws eight adjacent keys and the group shares them, so whole warps must call this.
  __forceinline__ u32 draw_kept(int row, int end) const {
    if (!params.seed) return ~0u;
    static_assert(8 * kGroup >= kMostKeys && kGroup <= kWarpThreads, "a group draws a whole row");
    u32 drawn = 0, kept = 0;
    if (8 * lane < end)
      drawn = draw_eight(*params.seed, entry(row), 8 * lane, params.keep_threshold);
    const int first_thread = threadIdx.x % kWarpThreads - lane;
#pragma unroll
    for (int own = 0; own < kOwnKeys; ++own) {
      const int key = own * kGroup + lane;
      kept |= (__shfl_sync(0xffffffffu, drawn, first_thread + key / 8) >> key % 8 & 1) << own;
    }
    return kept;
  }
};
