// Attention's backward pass. Each gradient is summed by one block in its registers, so the order never varies. The
// price is that each kernel makes the scores again.
//
// With weights w, kept weights k, and e = output_grad @ value.T, the scores' gradient is scale * (k * e - w * delta).
// There `scale` is the dropout's, and comes last. A query's delta is output_grad . output / scale.
#pragma once

#include "forward.cuh"

// The rows of `terms`, which are zero past the last query.
constexpr int kLogTotal = 0, kDelta = 1, kTop = 2, kTerms = 3;

C2D_FUNCTION float* terms_of(const AttentionJob& job, Head head, int term) {
  return job.terms + (head.number(job) * kTerms + term) * padded_queries(job);
}

// Those of a thread's two queries.
using Terms = float[2][kTerms];

C2D_FUNCTION void make_terms(const AttentionJob& job, Head head, int first_query, Terms& terms) {
  constexpr int kCount = kChunk / sizeof(Element), kChunks = kValueSize / kCount;
  using Chunk = Vector<Element, kCount>;
  float2 statistics[2];
  float sums[2] = {};
  // With no branch between them, all the loads are in flight together.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 query = min(first_query + upper_row() + 8 * half, job.queries - 1);
    statistics[half] = reinterpret_cast<const float2*>(job.statistics)[head.number(job) * job.queries + query];
    const auto* output = reinterpret_cast<const Chunk*>(head.of(job.output) + u64(query) * job.output.row);
    const auto* grad = reinterpret_cast<const Chunk*>(head.of(job.output_grad) + u64(query) * job.output_grad.row);
#pragma unroll
    for (int first = 0; first < kChunks; first += 4) {
      const int chunk = first + lane() % 4;
      float left[kCount], right[kCount], sum = 0;
      unpack(Chunk(output[min(chunk, kChunks - 1)]), left), unpack(Chunk(grad[min(chunk, kChunks - 1)]), right);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sum = fmaf(left[i], right[i], sum);
      sums[half] += chunk < kChunks ? sum : 0;
    }
  }
  const float unscale = job.draw.scale32 == 0 ? 0 : 1 / job.draw.scale32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    terms[half][kLogTotal] = statistics[half].y + (kAdds ? 0 : statistics[half].x);
    terms[half][kDelta] = row_sum(sums[half]) * unscale, terms[half][kTop] = statistics[half].x;
  }
#pragma unroll
  for (int i = 0; i < 2 * kTerms; ++i) {
    const int query = first_query + upper_row() + 8 * (i % 2);
    if (left_column() == 0 && query < padded_queries(job) && (kAdds || i / 2 != kTop)) {
      terms_of(job, head, i / 2)[query] = query < job.queries ? terms[i % 2][i / 2] : 0;
    }
  }
}

// What stays the same along a row of queries.
struct QueryTiles {
  Tile<Element, kRows, kKeySize> query;
  Tile<Element, kRows, kValueSize> grad;

  static constexpr int kBytes = decltype(query)::kBytes + decltype(grad)::kBytes;

  C2D_FUNCTION explicit QueryTiles(u32 start) : query{start}, grad{query.end()} {}

  C2D_FUNCTION void load(const AttentionJob& job, Head head, int first_query) const {
    query.load(head.of(job.query), job.query.row, first_query, job.queries);
    grad.load(head.of(job.output_grad), job.output_grad.row, first_query, job.queries);
  }
};

using QueryBits = SavedBits<kRows, kColumns>;

// The gradient of a tile of scores whose rows are queries, less the dropout's scale.
C2D_FUNCTION void score_gradient(const AttentionJob& job, const QueryTiles& rows, const KeyStage& columns,
                                 const HeadMask& mask, QueryBits bits, const Terms& terms, int warp_row,
                                 int first_query, int first_key, Scores& scores) {
  Scores effects;
  multiply_transposed(scores, rows.query, warp_row, columns.key);
  multiply_transposed(effects, rows.grad, warp_row, columns.value);
  const KeptByQueries kept(mask, bits, warp_row, first_query, first_key);
  await<1>(scores);
  apply_bias<false>(scores, columns.bias, warp_row, job.scale);
  hide_keys(job, scores, first_query, first_key);
  const float factor = factor_for(scores, job.scale, any_is_huge(terms[0][kLogTotal], terms[1][kLogTotal]));
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    scores[i] = power_of_two(exponent(scores[i], factor, terms[half_of(i)][kTop], terms[half_of(i)][kLogTotal]));
  }
  pin(scores);
  await(effects);
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) scores[i] *= (kept(i) ? effects[i] : 0) - terms[half_of(i)][kDelta];
}

template <typename T>
C2D_FUNCTION void store_bias_gradient(const AttentionJob& job, const Scores& values, Head head, int query, int key) {
  if constexpr (kAdds) {
    const float factors[2] = {job.draw.scale32, job.draw.scale32};
    store<T>(values, factors, head.of(job.bias_grad), job.bias_grad.row, query, job.queries, key, job.keys);
  }
}

// It runs first. With kBiasGradient it also writes the gradient of a bias that is not broadcast, where it sees keys.
template <int kSharedBytes>
C2D_FUNCTION void attention_query_gradient(const AttentionJob& job) {
  constexpr int kTiles = QueryTiles::kBytes + kStages * KeyStage::kBytes, kEnd = kTiles + kStages * QueryBits::kBytes;
  static_assert(kEnd + Pipeline::kBytes == kSharedBytes);

  const Share share(job);
  const Head head = share.head, of_keys = head.of_keys(job);
  const int block_query = (job.pieces.number - 1 - share.piece) * kRows, warp_row = first_row_of_warp();
  const int first_query = block_query + warp_row, end = keys_of_team(job, block_query, warp_row);
  const Pipeline pipeline(kEnd);
  const QueryTiles rows(0);
  rows.load(job, head, block_query);
  const HeadMask mask(job, head);

  Terms terms;
  float sums[rounded_up(kKeySize, 16) / 2] = {};
  int loaded = 0, used = 0;
  const auto load = [&](u32 stage) {
    KeyStage(QueryTiles::kBytes, stage).load(job, head, of_keys, block_query, loaded);
    mask.load(QueryBits{kTiles + stage * QueryBits::kBytes}, block_query, loaded);
    loaded += kColumns;
  };
  const auto prepare = [&] { make_terms(job, head, first_query, terms); };
  const auto use = [&](u32 stage, auto meanwhile) {
    const KeyStage columns(QueryTiles::kBytes, stage);
    const int first_key = used;
    used += kColumns;
    if (first_key >= end || hides_all<kTeamRows, kColumns>(columns.bias, first_row_of_team(warp_row), 0)) {
      return meanwhile();
    }
    Scores scores;
    const QueryBits bits{kTiles + stage * QueryBits::kBytes};
    score_gradient(job, rows, columns, mask, bits, terms, warp_row, first_query, first_key, scores);
    if (kBiasGradient) store_bias_gradient<Bias>(job, scores, head, first_query, first_key);
    Weights weights;
    weights.set(scores);
    add_product(sums, weights, columns.key);
    meanwhile();
    await(sums);
  };
  pipeline.run(parts(keys_seen(job, block_query + kRows), kColumns), load, prepare, use);
  const float factor = job.draw.scale32 * job.scale;
  store<Element>(sums, {factor, factor}, head.of(job.query_grad), job.query_grad.row, first_query, job.queries, 0,
                 job.key_size);
}

// For a bias that batch entries or heads share. A block takes one tile of it, walks over some of those, and writes its
// sum as floats.
template <int kSharedBytes>
C2D_FUNCTION void attention_bias_gradient(const AttentionJob& job) {
  using BiasTile = decltype(KeyStage::bias);
  constexpr int kStage = QueryTiles::kBytes + KeyStage::kBytes - BiasTile::kBytes;
  constexpr int kTiles = BiasTile::kBytes + kStages * kStage, kEnd = kTiles + kStages * QueryBits::kBytes;
  static_assert(kEnd + Pipeline::kBytes == kSharedBytes);

  const int across = parts(job.keys, kColumns), warp_row = first_row_of_warp();
  const Share share(job);
  const int block_query = share.piece / across * kRows, first_key = share.piece % across * kColumns;
  const int first_query = block_query + warp_row;
  const int first_batch = share.head.batch * job.summed_batches,
            batches = min(job.summed_batches, job.batches - first_batch);
  const int count = first_key < keys_seen(job, block_query + kRows) ? batches * job.summed_heads : 0;
  const BiasTile bias{0};
  const Pipeline pipeline(kEnd);
  if (count) load_bias(job, bias, share.head, block_query, first_key);

  const auto head_at = [&](int n) {
    return Head{first_batch + n / job.summed_heads, share.head.index + n % job.summed_heads};
  };
  Scores sums = {};
  int loaded = 0, used = 0;
  const auto load = [&](u32 stage) {
    const Head head = head_at(loaded++), of_keys = head.of_keys(job);
    const QueryTiles rows(bias.end() + stage * kStage);
    const KeyStage columns(rows.grad.end(), 0);
    rows.load(job, head, block_query);
    columns.key.load(of_keys.of(job.key), job.key.row, first_key, job.keys);
    columns.value.load(of_keys.of(job.value), job.value.row, first_key, job.keys);
    HeadMask(job, head).load(QueryBits{kTiles + stage * QueryBits::kBytes}, block_query, first_key);
  };
  const auto use = [&](u32 stage, auto meanwhile) {
    const Head head = head_at(used++);
    const QueryTiles rows(bias.end() + stage * kStage);
    KeyStage columns(rows.grad.end(), 0);
    columns.bias = bias;
    Terms terms;
#pragma unroll
    for (int i = 0; i < 2 * kTerms; ++i) {
      terms[i % 2][i / 2] = terms_of(job, head, i / 2)[min(first_query + upper_row() + 8 * (i % 2), job.queries - 1)];
    }
    Scores scores;
    const QueryBits bits{kTiles + stage * QueryBits::kBytes};
    score_gradient(job, rows, columns, HeadMask(job, head), bits, terms, warp_row, first_query, first_key, scores);
    meanwhile();
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[i] += scores[i];
  };
  pipeline.run(count, load, [] {}, use);
  store_bias_gradient<float>(job, sums, share.head, first_query, first_key);
}

// What a block whose rows are keys loads for each tile. Queries past the end are zeros, and so add nothing.
struct QueryStage {
  Tile<Element, kColumns, kKeySize> query;
  Tile<Element, kColumns, kValueSize> grad;
  Tile<Bias, kColumns, kRows> bias;
  // These come after the tiles of all stages, which must start at multiples of 1024.
  u32 terms;
  SavedBits<kColumns, kRows> bits;

  static constexpr int kTiles = decltype(query)::kBytes + decltype(grad)::kBytes + decltype(bias)::kBytes;
  static constexpr int kTermBytes = kTerms * kColumns * sizeof(float);
  static constexpr int kBytes = kTiles + kTermBytes + decltype(bits)::kBytes;

  C2D_FUNCTION QueryStage(u32 first, u32 stage)
      : query{first + stage * kTiles},
        grad{query.end()},
        bias{grad.end()},
        terms(first + kStages * kTiles + stage * (kBytes - kTiles)),
        bits{terms + kTermBytes} {}

  C2D_FUNCTION void load(const AttentionJob& job, Head head, int first_query, int first_key) const {
    query.load(head.of(job.query), job.query.row, first_query, job.queries);
    grad.load(head.of(job.output_grad), job.output_grad.row, first_query, job.queries);
    load_bias(job, bias, head, first_query, first_key);
    HeadMask(job, head).load(bits, first_query, first_key);
    static_assert(kTermBytes <= kThreads * kChunk);
    // The first warps have loaded the bits.
    if (const u32 own = kThreads - 1 - threadIdx.x; own < (kAdds ? kTerms : kTop) * kColumns / 4) {
      const int first = first_query + own % (kColumns / 4) * 4;
      start_copy(terms + own * kChunk, terms_of(job, head, own / (kColumns / 4)) + first, first < job.queries);
    }
  }

  C2D_FUNCTION bool has_huge_top() const {
    const float2 pair =
        reinterpret_cast<const float2*>(shared_memory + terms)[(kLogTotal * kColumns + 2 * lane() % kColumns) / 2];
    return !kAdds && any_is_huge(pair.x, pair.y);
  }
};

// One term for each of a thread's columns.
class ColumnTerms {
 public:
  C2D_FUNCTION ColumnTerms(const QueryStage& stage, int term) {
    const auto* own = reinterpret_cast<const float2*>(shared_memory + stage.terms) + term * kColumns / 2 + lane() % 4;
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) pairs_[n] = own[4 * n];
  }

  C2D_FUNCTION float operator()(int i) const { return i % 2 ? pairs_[i / 4].y : pairs_[i / 4].x; }

 private:
  float2 pairs_[kColumns / 8];
};

// The gradients of the keys and the values, over `summed_heads` of the heads that share them. With kBiasGradient, it
// also sums the scores' gradient for each key, into one row of floats for each head.
template <int kSharedBytes>
C2D_FUNCTION void attention_key_gradient(const AttentionJob& job) {
  const Tile<Element, kRows, kKeySize> key{0};
  const Tile<Element, kRows, kValueSize> value{key.end()};
  constexpr int kTiles = key.kBytes + value.kBytes + kStages * QueryStage::kBytes;
  static_assert(kTiles + Pipeline::kBytes == kSharedBytes);
  const Share share(job);
  const int block_key = share.piece * kRows, warp_row = first_row_of_warp(), first_key = block_key + warp_row;
  const int team_key = block_key + first_row_of_team(warp_row);
  const int begin = kCausal ? max(block_key - job.first_query, 0) / kColumns * kColumns : 0;
  const int count = begin < job.queries ? parts(job.queries - begin, kColumns) * job.summed_heads : 0;
  const Pipeline pipeline(kTiles);
  if (count) {
    key.load(share.head.of_keys(job).of(job.key), job.key.row, block_key, job.keys);
    value.load(share.head.of_keys(job).of(job.value), job.value.row, block_key, job.keys);
  }

  struct Place {
    Head head;
    int query;
  } loaded{share.head, begin}, used = loaded;
  const auto take = [&](Place& next) {
    const Place place = next;
    next.query += kColumns;
    if (kSumsHeads && next.query >= job.queries) next.query = begin, ++next.head.index;
    return place;
  };
  float key_sums[key.kPadded / 2] = {}, value_sums[value.kPadded / 2] = {}, bias_sums[2] = {};
  const auto load = [&](u32 stage) {
    const Place place = take(loaded);
    QueryStage(value.end(), stage).load(job, place.head, place.query, block_key);
  };
  const auto use = [&](u32 stage, auto meanwhile) {
    const QueryStage columns(value.end(), stage);
    const Place place = take(used);
    if (team_key >= keys_seen(job, place.query + kColumns)) return meanwhile();
    if (hides_all<kColumns, kTeamRows>(columns.bias, 0, team_key - block_key)) return meanwhile();
    Scores scores, effects;
    multiply_transposed(scores, key, warp_row, columns.query);
    // Drawing is best begun early, and reading late, when the bits take up no registers meanwhile.
    KeptByKeys kept;
    if (kDraws) kept.draw(HeadMask(job, place.head), place.query, first_key);
    multiply_transposed(effects, value, warp_row, columns.grad);
    const ColumnTerms log_totals(columns, kLogTotal);
    const bool is_huge = columns.has_huge_top();
    await<1>(scores);
    apply_bias<true>(scores, columns.bias, warp_row, job.scale);
    // Column `diagonal` is the first query that sees the warp's first key.
    if (const int diagonal = first_key - job.first_query - place.query; kCausal && diagonal + 15 > 0) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        if (column_of(i) - 8 * half_of(i) < diagonal + upper_row() - left_column()) scores[i] = -infinity();
      }
    }
    const float factor = factor_for(scores, job.scale, is_huge);
    const ColumnTerms tops(columns, kAdds ? kTop : kLogTotal);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      scores[i] = power_of_two(exponent(scores[i], factor, tops(i), log_totals(i)));
    }
    await(effects);
    const ColumnTerms deltas(columns, kDelta);
    if (!kDraws) kept.read(columns.bits, warp_row);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const float weight = scores[i];
      scores[i] = kept(i) ? weight : 0;
      effects[i] = fmaf(scores[i], effects[i], -weight * deltas(i));
      if (kBiasGradient) bias_sums[half_of(i)] += effects[i];
    }
    Weights weights, gradient;
    weights.set(scores), gradient.set(effects);
    add_product(value_sums, weights, columns.grad);
    add_product(key_sums, gradient, columns.query);
    meanwhile();
    await(value_sums), await(key_sums);
  };
  pipeline.run(count, load, [] {}, use);

  const Head target{share.head.batch, kSumsHeads ? share.head.of_keys(job).index : share.head.index};
  const float gain = job.draw.scale32, factor = gain * job.scale;
  store<Element>(value_sums, {gain, gain}, target.of(job.value_grad), job.value_grad.row, first_key, job.keys, 0,
                 job.value_size);
  store<Element>(key_sums, {factor, factor}, target.of(job.key_grad), job.key_grad.row, first_key, job.keys, 0,
                 job.key_size);
#pragma unroll
  for (int half = 0; half < 2 && kBiasGradient; ++half) {
    const float sum = row_sum(bias_sums[half]) * gain;
    const int row = first_key + upper_row() + 8 * half;
    if (left_column() == 0 && row < job.keys) reinterpret_cast<float*>(target.of(job.bias_grad))[row] = sum;
  }
}
