// What is done to a tile of scores: the bias, the causal mask and the dropout mask.
//
// A warp draws the dropout mask for 16 rows and 64 columns as one word in each lane, and its threads then fetch their
// bits by shuffles. That needs no memory, so it runs while the tensor cores are busy.
#pragma once

#include "products.cuh"

constexpr float kLog2E = 1.4426950408889634f;

C2D_FUNCTION float infinity() { return __uint_as_float(0x7F800000u); }

C2D_FUNCTION float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

C2D_FUNCTION int padded_queries(const AttentionJob& job) { return rounded_up(job.queries, 32); }

// The saved bits of a tile, in shared memory: for each 32 keys, a word for each query.
template <int kQueries, int kKeys>
struct SavedBits {
  static constexpr int kBytes = kDraws ? 0 : kQueries * kKeys / 8;

  u32 start;

  template <typename T>
  C2D_FUNCTION T at(u32 query, u32 key) const {
    return *reinterpret_cast<const T*>(shared_memory + start + 4 * (key / 32 * kQueries + query));
  }
};

// One head's dropout mask.
class HeadMask {
 public:
  C2D_FUNCTION HeadMask(const AttentionJob& job, Head head)
      : job_(job),
        stream_{job.draw.seed, job.draw.counter, job.draw.threshold},
        start_(job.start + head.batch * job.batch_step + head.index * job.head_step),
        words_(job.bits + head.number(job) * job.head_words) {
    if (kIndirect) stream_.seed = job.draw.key[0], stream_.counter += job.draw.key[1] / 4;
  }

  C2D_FUNCTION const Stream& stream() const { return stream_; }

  template <int kQueries, int kKeys>
  C2D_FUNCTION void load(SavedBits<kQueries, kKeys> tile, int first_query, int first_key) const {
    static_assert(tile.kBytes <= kThreads * kChunk);
    const int query = first_query + threadIdx.x % (kQueries / 4) * 4;
    const int key = first_key + threadIdx.x / (kQueries / 4) * 32;
    if (kDraws || threadIdx.x * kChunk >= tile.kBytes) return;
    start_copy(tile.start + threadIdx.x * kChunk, word(query, key), query < job_.queries && exists(query, key));
  }

  // For rows that are queries: a lane has one of them, and 32 keys. It saves them if the job has bits.
  C2D_FUNCTION u32 draw_by_queries(int first_query, int first_key) const {
    const int query = first_query + lane() % 16, key = first_key + lane() / 16 * 32;
    const u32 bits = draw<4>(query, key);
    if (job_.bits && query < padded_queries(job_) && exists(query, key)) *word(query, key) = bits;
    return bits;
  }

  // For rows that are keys: a lane has all 16, for two queries.
  C2D_FUNCTION u32 draw_by_keys(int first_query, int first_key) const {
    const int query = first_query + 2 * lane();
    return __byte_perm(draw<2>(query, first_key), draw<2>(query + 1, first_key), 0x5410);
  }

 private:
  C2D_FUNCTION bool is_triangle() const { return kCausal && job_.first_query == 0; }
  C2D_FUNCTION bool exists(int query, int key) const { return key < job_.keys && (!is_triangle() || key <= query); }

  // In a triangle, the words of each 32 keys are 32 fewer than those before them.
  C2D_FUNCTION u32* word(u32 query, u32 key) const {
    return words_ + query + u64(key / 32) * (padded_queries(job_) - (is_triangle() ? key / 2 + 16 : 0));
  }

  // The low 8 * kBlocks bits are those from this element on.
  template <int kBlocks>
  C2D_FUNCTION u32 draw(u32 query, u32 key) const {
    const u64 row = start_ + u64(query) * u32(job_.keys), block = row / 8 + key / 8;
    if constexpr (!kRagged) {
      return draw_blocks<kBlocks, true>(stream_, block);
    } else if constexpr (kBlocks < 4) {
      return draw_blocks<kBlocks + 1, true>(stream_, block) >> row % 8;
    } else {
      const u32 front = draw_blocks<kBlocks, true>(stream_, block);
      return __funnelshift_r(front, draw_blocks<1, true>(stream_, block + kBlocks), row % 8);
    }
  }

  const AttentionJob& job_;
  Stream stream_;
  u64 start_;
  u32* words_;
};

// A thread's bits of a tile whose rows are queries.
class KeptByQueries {
 public:
  C2D_FUNCTION KeptByQueries(const HeadMask& mask, SavedBits<kRows, kColumns> saved, int warp_row, int first_query,
                             int first_key) {
    const u32 own = kDraws ? mask.draw_by_queries(first_query, first_key) : 0;
#pragma unroll
    for (int n = 0; n < kColumns / 16; ++n) {
      words_[n] = kDraws ? __shfl_sync(kAllLanes, own, upper_row() + 8 * n)
                         : saved.at<u32>(warp_row + upper_row() + n % 2 * 8, n / 2 * 32);
    }
  }

  C2D_FUNCTION bool operator()(int i) const { return word_of(i) >> left_column() & 1 << column_of(i) % 32; }

  C2D_FUNCTION void drop(Weights& weights) const {
#pragma unroll
    for (int n = 0; n < sizeof weights.words / 4; ++n) {
      if constexpr (kIsFloat) {
        weights.words[n] = (*this)(n) ? weights.words[n] : 0;
      } else {
        // With a pair's bits at the top of two bytes, one instruction spreads each over its half of the word.
        const u32 word = word_of(2 * n), byte = column_of(2 * n) % 32 / 8;
        u32 both;
        asm("prmt.b32 %0, %1, %2, %3;"
            : "=r"(both)
            : "r"(word << 7 - left_column()), "r"(word << 6 - left_column()), "r"(0xCC88 + 0x1111 * byte));
        weights.words[n] &= both;
      }
    }
  }

 private:
  C2D_FUNCTION u32 word_of(int i) const { return words_[column_of(i) / 32 * 2 + half_of(i)]; }

  u32 words_[kColumns / 16];
};

// The same where the rows are keys.
class KeptByKeys {
 public:
  C2D_FUNCTION void draw(const HeadMask& mask, int first_query, int first_key) {
    const u32 own = mask.draw_by_keys(first_query, first_key);
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) words_[n] = __shfl_sync(kAllLanes, own, 4 * n + lane() % 4);
  }

  C2D_FUNCTION void read(SavedBits<kColumns, kRows> saved, int warp_row) {
#pragma unroll
    for (int n = 0; n < kColumns / 8; ++n) {
      const uint2 both = saved.at<uint2>(8 * n + left_column(), warp_row);
      words_[n] = __byte_perm(both.x, both.y, warp_row % 32 ? 0x7632 : 0x5410);
    }
  }

  C2D_FUNCTION bool operator()(int i) const {
    return words_[i / 4] & 1 << upper_row() << (8 * half_of(i) + i % 2 * 16);
  }

 private:
  u32 words_[kColumns / 8];
};

template <typename T>
C2D_FUNCTION float biased(float score, T bias, float scale) {
  return fmaf(score, scale, widen(bias));
}

C2D_FUNCTION float biased(float score, Allowed allowed, float) { return allowed.flag ? score : -infinity(); }

// Applies the bias, which leaves the scores scaled if it is added. `tile` has queries for rows.
template <bool kRowsAreKeys, typename BiasTile>
C2D_FUNCTION void apply_bias(Scores& scores, BiasTile tile, int warp_row, float scale) {
  if constexpr (kHasBias) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      Vector<typename BiasTile::Type, 2> pair;
      const int row = warp_row + upper_row();
      if constexpr (kRowsAreKeys) {
        for (int e = 0; e < 2; ++e) pair.at[e] = tile.at(left_column() + e, row, column_of(i), 8 * half_of(i));
      } else {
        pair = tile.template at<decltype(pair)>(row, left_column(), 8 * half_of(i), column_of(i));
      }
#pragma unroll
      for (int e = 0; e < 2; ++e) scores[i + e] = biased(scores[i + e], pair.at[e], scale);
    }
  }
}

// Whether the bias hides a whole part of its tile, as a mask for padding or one that is causal does for many. Each
// warp of a team looks at all of it, and so comes to the same answer. Most parts are known by their lower left corner.
template <int kHeight, int kWidth, typename BiasTile>
C2D_FUNCTION bool hides_all(BiasTile tile, int first_row, int first_column) {
  if constexpr (!kHasBias || kBiasGradient) {
    return false;
  } else {
    constexpr u32 kHidden = !kAdds               ? 0
                            : kSame<Bias, float> ? 0xFF800000u
                            : kSame<Bias, Half>  ? 0xFC00FC00u
                                                 : 0xFF80FF80u;
    constexpr int kAcross = kWidth / tile.kPerChunk;
    if (__any_sync(kAllLanes, tile.template at<u32>(first_row + kHeight - 1, first_column) != kHidden)) return false;
    u32 shown = 0;
#pragma unroll 2
    for (int n = lane(); n < kHeight * kAcross; n += kWarp) {
      const u32 at = tile.chunk(first_row + n / kAcross, first_column / tile.kPerChunk + n % kAcross);
      const uint4 words = *reinterpret_cast<const uint4*>(shared_memory + at);
      shown |= (words.x ^ kHidden) | (words.y ^ kHidden) | (words.z ^ kHidden) | (words.w ^ kHidden);
    }
    return !__any_sync(kAllLanes, shown);
  }
}

C2D_FUNCTION int first_row_of_team(int warp_row) { return warp_row / kTeamRows * kTeamRows; }

template <typename BiasTile>
C2D_FUNCTION void load_bias(const AttentionJob& job, BiasTile tile, Head head, int first_query, int first_key) {
  if constexpr (kHasBias) {
    const int first = first_key * job.bias_step;
    tile.load(head.of(job.bias) + first * sizeof(Bias), job.bias.row, first_query, job.queries,
              job.bias_columns - first);
  }
}

// How many keys, from the first, are seen by any of the queries before `end`.
C2D_FUNCTION int keys_seen(const AttentionJob& job, int end) {
  return kCausal ? min(job.keys, job.first_query + min(end, job.queries)) : job.keys;
}

// Hides the keys that a warp's queries do not see, and those past the end.
C2D_FUNCTION void hide_keys(const AttentionJob& job, Scores& scores, int first_query, int first_key) {
  if (first_key + kColumns <= keys_seen(job, first_query + 1)) return;
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    const int seen = keys_seen(job, first_query + upper_row() + 8 * half_of(i) + 1);
    if (column_of(i) >= seen - first_key - left_column()) scores[i] = -infinity();
  }
}

// A score's weight is 2^(its exponent). Without an added bias, the scale and the change of base are one `factor`, which
// `top` has in it. A bias may be the lowest float, which no factor may touch, and beside which `log_total` would be
// lost.
C2D_FUNCTION float exponent(float score, float factor, float top) {
  return kAdds ? (score - top) * kLog2E : fmaf(score, factor, -top);
}

// The same, normalised. Without an added bias, `log_total` must have the top in it.
C2D_FUNCTION float exponent(float score, float factor, float top, float log_total) {
  return kAdds ? fmaf(score - top, kLog2E, -log_total) : fmaf(score, factor, -log_total);
}

// A top is a rounded product, and `exponent` does not round its own. Beside a huge top their difference would overflow.
// The whole warp asks this of two tops each.
C2D_FUNCTION bool any_is_huge(float first, float second) {
  return __any_sync(kAllLanes, fmaxf(fabsf(first), fabsf(second)) > 1024);
}

// The factor for `exponent`. If `rounds`, it goes into the scores at once, which takes an instruction more for each.
C2D_FUNCTION float factor_for(Scores& scores, float scale, bool rounds) {
  if (kAdds || !rounds) return scale * kLog2E;
#pragma unroll
  for (float& score : scores) score *= scale * kLog2E;
  return 1;
}
