// Attention's forward pass. The softmax keeps a running maximum, and the dropout's scale comes once, at the end.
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
  const int first = block_query + warp_row / kTeamRows * kTeamRows;
  return first < job.queries ? keys_seen(job, first + kTeamRows) : 0;
}

template <int kSharedBytes>
C2D_FUNCTION void attention_forward(const AttentionJob& job) {
  using QueryTile = Tile<Element, kRows, kKeySize>;
  constexpr int kTiles = QueryTile::kBytes + kStages * KeyStage::kBytes;
  static_assert(kTiles + Pipeline::kBytes == kSharedBytes);

  const int pieces = parts(job.queries, kRows);
  const Share share(job, pieces);
  const Head head = share.head, of_keys = head.of_keys(job);
  const int block_query = (pieces - 1 - share.piece) * kRows, warp_row = first_row_of_warp();
  const int first_query = block_query + warp_row, end = keys_of_team(job, block_query, warp_row);
  const QueryTile query{0};
  query.load(head.of(job.query), job.query.row, block_query, job.queries);
  const Pipeline pipeline(kTiles);
  const HeadMask mask(job, head);
  if (job.saved_key && blockIdx.x == 0 && threadIdx.x == 0) {
    job.saved_key[0] = mask.stream().seed, job.saved_key[1] = 4 * mask.stream().counter;
  }

  float output[rounded_up(kValueSize, 16) / 2] = {}, tops[2] = {-infinity(), -infinity()}, totals[2] = {};
  int loaded = 0, used = 0;
  const auto load = [&](u32 stage) {
    KeyStage(query.end(), stage).load(job, head, of_keys, block_query, loaded);
    loaded += kColumns;
  };
  u32 words[kMaskWords];
#if C2D_EARLY
  words[0] = mask.by_queries<true>(first_query, 0);
#endif
  pipeline.run(parts(keys_seen(job, block_query + kRows), kColumns), load, [] {}, [&](u32 stage) {
    const KeyStage tiles(query.end(), stage);
    const int first_key = used;
    used += kColumns;
    if (first_key >= end) return;
    Scores scores;
    multiply_transposed(scores, query, warp_row, tiles.key);
#pragma unroll
    for (int n = C2D_EARLY; n < kMaskWords; ++n) words[n] = mask.by_queries<true>(first_query, first_key + 64 * n);
    await(scores);
    apply_bias<false>(scores, tiles.bias, warp_row, job.scale);
    hide_keys(job, scores, first_query, first_key);

    float largest[2] = {scores[0], scores[2]}, shifts[2], fades[2];
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) largest[half_of(i)] = fmaxf(largest[half_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = fmaxf(tops[half], row_maximum(largest[half]) * (kAdds ? 1 : job.scale * kLog2E));
      shifts[half] = top == -infinity() ? 0 : top;
      fades[half] = power_of_two((tops[half] - shifts[half]) * (kAdds ? kLog2E : 1));
      tops[half] = top, totals[half] *= fades[half];
    }
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      totals[half_of(i)] += scores[i] = power_of_two(exponent(scores[i], job.scale, shifts[half_of(i)]));
    }
#pragma unroll
    for (int i = 0; i < sizeof output / 4; ++i) output[i] *= fades[half_of(i)];
    Weights weights(scores);
    KeptByQueries(words).drop(weights);
    add_product(output, weights, tiles.value);
#if C2D_EARLY
    if (used < end) words[0] = mask.by_queries<true>(first_query, used);
#endif
    await(output);
  });

  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = row_sum(totals[half]);
    const int row = first_query + upper_row() + 8 * half;
    factors[half] = total == 0 ? 0 : job.draw.scale32 / total;
    if (left_column() == 0 && row < job.queries) {
      // With these, a row that sees no key gets weights of 0 in the backward pass.
      const float2 both = total == 0 ? make_float2(0, infinity()) : make_float2(tops[half], log2f(total));
      reinterpret_cast<float2*>(job.statistics)[head.number(job) * job.queries + row] = both;
    }
  }
  store<Element>(output, factors, head.of(job.output), job.output.row, first_query, job.queries, 0, job.value_size);
}
