// Attention's forward pass. The dropout's scale comes once, at the end, with the softmax's denominator.
#pragma once

#include "masks.cuh"

// What a block whose rows are queries loads for each tile.
struct KeyStage {
  Tile<Element, kColumns, kKeySize> key;
  Tile<Element, kColumns, kValueSize> value;
  Tile<Bias, kRows, kColumns> bias;

  static constexpr int kBytes = decltype(key)::kBytes + decltype(value)::kBytes + decltype(bias)::kBytes;

  C2D_FUNCTION KeyStage(u32 first, u32 stage) : key{first + stage * kBytes}, value{key.end()}, bias{value.end()} {}

  C2D_FUNCTION void load(const AttentionJob& job, Head head, Head of_keys, int first_query, int first_key) const {
    key.load(of_keys.of(job.key), job.key.row, first_key, job.keys);
    value.load(of_keys.of(job.value), job.value.row, first_key, job.keys);
    load_bias(job, bias, head, first_query, first_key);
  }
};

// The keys that the warps around this one must walk over together. It is 0 if they have no queries.
C2D_FUNCTION int keys_of_team(const AttentionJob& job, int block_query, int warp_row) {
  const int first = block_query + first_row_of_team(warp_row);
  return first < job.queries ? keys_seen(job, first + kTeamRows) : 0;
}

// The softmax of a thread's two rows, one tile at a time.
//
// Weights are relative to a `top` score. That need not be the largest so far, only near enough that nothing overflows.
// So it stays until a tile's weights turn out too large, which saves most tiles the search and the rescaling.
class Softmax {
 public:
  // `sums` are those of the earlier weights times anything, and follow any change of the top.
  template <int kCount>
  C2D_FUNCTION void weigh(Scores& scores, float scale, Weights& weights, float (&sums)[kCount]) {
    float added[2];
    // A bias may rise along the row, as ALiBi's does. Until a row has seen a key, its top is huge.
    bool moves = kAdds || any_is_huge(tops_[0], tops_[1]);
#pragma unroll 1
    for (;; moves = true) {
      const float factor = factor_for(scores, scale, moves);
      if (moves) move_tops(scores, sums);
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 2) {
        const float left = power_of_two(exponent(scores[i], factor, shift(half_of(i))));
        const float right = power_of_two(exponent(scores[i + 1], factor, shift(half_of(i))));
        added[half_of(i)] = i < 4 ? left + right : added[half_of(i)] + (left + right);
        weights.set(i, left, right);
      }
      if (moves || !__any_sync(kAllLanes, fmaxf(added[0], added[1]) > kMostAdded)) break;
    }
    totals_[0] += added[0], totals_[1] += added[1];
  }

  C2D_FUNCTION float top(int half) const { return tops_[half]; }
  C2D_FUNCTION float total(int half) const { return row_sum(totals_[half]); }

 private:
  static constexpr float kMostAdded = 256;

  C2D_FUNCTION float shift(int half) const { return tops_[half] == -infinity() ? 0 : tops_[half]; }

  template <int kCount>
  C2D_FUNCTION void move_tops(const Scores& scores, float (&sums)[kCount]) {
    float largest[2] = {scores[0], scores[2]}, fades[2];
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) largest[half_of(i)] = fmaxf(largest[half_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float before = tops_[half];
      tops_[half] = fmaxf(before, row_maximum(largest[half]));
      totals_[half] *= fades[half] = power_of_two((before - shift(half)) * (kAdds ? kLog2E : 1));
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= fades[half_of(i)];
  }

  float tops_[2] = {-infinity(), -infinity()}, totals_[2] = {};
};

template <int kSharedBytes>
C2D_FUNCTION void attention_forward(const AttentionJob& job) {
  const Tile<Element, kRows, kKeySize> query{0};
  constexpr int kTiles = query.kBytes + kStages * KeyStage::kBytes;
  static_assert(kTiles + Pipeline::kBytes == kSharedBytes);

  const Share share(job);
  const Head head = share.head, of_keys = head.of_keys(job);
  const int block_query = (job.pieces.number - 1 - share.piece) * kRows, warp_row = first_row_of_warp();
  const int first_query = block_query + warp_row, end = keys_of_team(job, block_query, warp_row);
  const Pipeline pipeline(kTiles);
  query.load(head.of(job.query), job.query.row, block_query, job.queries);
  const HeadMask mask(job, head);
  if (job.saved_key && blockIdx.x == 0 && threadIdx.x == 0) {
    job.saved_key[0] = mask.stream().seed, job.saved_key[1] = 4 * mask.stream().counter;
  }

  float output[rounded_up(kValueSize, 16) / 2] = {};
  Softmax softmax;
  int loaded = 0, used = 0;
  const auto load = [&](u32 stage) {
    KeyStage(query.end(), stage).load(job, head, of_keys, block_query, loaded);
    loaded += kColumns;
  };
  const auto use = [&](u32 stage, auto meanwhile) {
    const KeyStage tiles(query.end(), stage);
    const int first_key = used;
    used += kColumns;
    if (first_key >= end || hides_all<kTeamRows, kColumns>(tiles.bias, first_row_of_team(warp_row), 0)) {
      return meanwhile();
    }
    Scores scores;
    multiply_transposed(scores, query, warp_row, tiles.key);
    const KeptByQueries kept(mask, {}, warp_row, first_query, first_key);
    await(scores);
    apply_bias<false>(scores, tiles.bias, warp_row, job.scale);
    hide_keys(job, scores, first_query, first_key);
    Weights weights;
    softmax.weigh(scores, job.scale, weights, output);
    kept.drop(weights);
    add_product(output, weights, tiles.value);
    meanwhile();
    await(output);
  };
  pipeline.run(parts(keys_seen(job, block_query + kRows), kColumns), load, [] {}, use);

  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = softmax.total(half);
    const int row = first_query + upper_row() + 8 * half;
    factors[half] = total == 0 ? 0 : job.draw.scale32 / total;
    if (left_column() == 0 && row < job.queries) {
      // With these, a row that sees no key gets weights of 0 in the backward pass.
      const float2 both = total == 0 ? make_float2(0, infinity()) : make_float2(softmax.top(half), log2f(total));
      reinterpret_cast<float2*>(job.statistics)[head.number(job) * job.queries + row] = both;
    }
  }
  store<Element>(output, factors, head.of(job.output), job.output.row, first_query, job.queries, 0, job.value_size);
}
