// Attention with dropout, and its gradient. Compiled once per instruction set, like kernel.cc.
//
// Only one strip of scores exists at a time. Its keys lie along the vectors, as they do in both masks. The forward pass
// keeps a running softmax over the tiles of keys, and the backward pass makes the same scores again, bit for bit.
#include C2D_SHIMS

#include <sched.h>

#include "../dropout/maths.h"
#include "blocks.h"

namespace c2dropout {
namespace {

constexpr int64_t kHeadPitch = pitch_for(kLargestHead), kKeyPitch = pitch_for(kMostKeys);

struct Scratch {
  float queries[kMostQueries * kHeadPitch];
  float results[kMostQueries * kHeadPitch];  // The outputs, or the queries' gradients.
  float keys[kMostKeys * kHeadPitch], key_columns[kLargestHead * kKeyPitch];
  float values[kMostKeys * kHeadPitch], value_columns[kLargestHead * kKeyPitch];
  float key_gradients[kMostKeys * kHeadPitch];
  float scores[kStrip * kKeyPitch];
  float score_gradients[kMostQueries * kKeyPitch];
};
static_assert(sizeof(Scratch) <= sizeof(AttentionScratch));

// Combines all lanes.
template <typename Combine>
C2D_INLINE float fold(Floats values, const Combine& combine) {
#pragma GCC unroll 4
  for (int step = kFloats / 2; step; step /= 2) {
    Floats others;
#pragma GCC unroll 16
    for (int i = 0; i < kFloats; ++i) others[i] = values[i ^ step];
    values = combine(values, others);
  }
  return values[0];
}

C2D_INLINE float total(Floats values) {
  return fold(values, [](Floats a, Floats b) { return a + b; });
}

// It passes over a NaN in `a`, which reaches the result through the softmax's sum.
C2D_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Calls use(column, exp(score - maximum)) for each vector of a row. Below 2^-64 a weight is zero: it would be lost in
// any sum, and its products could be subnormal, which is slow.
template <int kCount = 4, typename Use>
C2D_INLINE void for_weights(const float* scores, int64_t columns, float maximum, const Use& use, int64_t c = 0) {
  for (; c + (kCount - 1) * kFloats < columns; c += kCount * kFloats) {
    Floats weights[kCount];
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      const Floats exponent = (load(scores + c + i * kFloats) - maximum) * 1.44269504f;
      weights[i] = exponent < -64.f ? spread(-127.f) : exponent;
    }
    raise_two_to(weights);
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) use(c + i * kFloats, weights[i]);
  }
  if constexpr (kCount > 1) for_weights<1>(scores, columns, maximum, use, c);
}

C2D_INLINE void scale_row(float* row, int64_t columns, float factor) {
  for (int64_t c = 0; c < columns; c += kFloats) store(row + c, load(row + c) * factor);
}

struct Range {
  int64_t first, count;
};

// Part `index` of a range that is cut into parts of `size`.
C2D_INLINE Range part_of(Range whole, int64_t size, int64_t index) {
  return {whole.first + index * size, at_most(size, whole.count - index * size)};
}

C2D_INLINE int64_t parts_in(int64_t count, int64_t size) { return (count + size - 1) / size; }

// What both passes do with the strips of one head of the queries.
class Head {
 public:
  Head(const AttentionJob& job, int64_t batch, int64_t head)
      : job_(job), batch_(batch), head_(head), index_(batch * job.key_heads * job.group + head) {}

  Window by_query(const Matrices& tensor, Range queries, int64_t size) const {
    return window(tensor, head_, queries, {0, size});
  }
  Window by_key(const Matrices& tensor, Range keys, int64_t size) const {
    return window(tensor, head_ / job_.group, keys, {0, size});
  }
  Window by_score(const Matrices& tensor, Range queries, Range keys) const {
    return window(tensor, head_, queries, keys);
  }

  float* statistics(int64_t query) const { return job_.statistics + 2 * (index_ * job_.queries + query); }

  // Where the saved bits of the strip that starts at this query begin.
  uint8_t* bits(int64_t query) const {
    return job_.bits + (index_ * round_up(job_.queries, 32) + query) * (round_up(job_.keys, 32) / 8);
  }

  // The keys up to the last that any of these queries sees.
  Range seen(Range queries, Range keys) const {
    keys.count = not_ahead(queries.first + queries.count - 1, keys);
    if (!job_.mask.data) return keys;
    const int64_t down = job_.mask.row, across = job_.mask.column;
    int64_t count = 0;
    with_elements(by_score(job_.mask, queries, keys), [&](const auto* mask) {
      for (int64_t r = down ? queries.count - 1 : 0; r >= 0 && count < keys.count; --r) {
        int64_t end = keys.count;
        while (end > count && widen(mask[r * down + (end - 1) * across]) == -kInfinity) --end;
        count = end;
      }
    });
    return {keys.first, count};
  }

  // A product over the head size. With few queries or keys, memory decides the time, so it is summed in pieces, which
  // halves its error.
  void dot(Product product) const {
    constexpr int64_t kPiece = 32;
    if (job_.queries >= 8 && job_.keys >= 16) return multiply(product);
    for (int64_t rest = product.depth; rest > 0; rest -= kPiece) {
      product.depth = at_most(rest, kPiece);
      multiply(product);
      product.left.data += kPiece, product.right = product.right.from(kPiece), product.adds = true;
    }
  }

  // The scores of a strip, with minus infinity as padding.
  void score(Range queries, Range keys, Block scaled_queries, Block key_columns, Block scores) const {
    const bool masked = job_.mask.data;
    if (masked) read(by_score(job_.mask, queries, keys), scores);
    dot({plain(scaled_queries), key_columns, scores, queries.count, job_.key_size, keys.count, masked});
    const int64_t padded = round_up(keys.count, kFloats);
    for (int64_t r = 0; r < queries.count; ++r) {
      const int64_t count = not_ahead(queries.first + r, keys);
      if (count == padded) return;
      int64_t c = count / kFloats * kFloats;
      store(scores[r] + c, lanes_of<float>((1 << (count - c)) - 1) ? load(scores[r] + c) : spread(-kInfinity));
      while ((c += kFloats) < padded) store(scores[r] + c, spread(-kInfinity));
    }
  }

  // Draws or fetches the dropout mask of a strip, in which each row follows the last without padding.
  void take_mask(Range queries, Range keys) {
    const int64_t size = queries.count * keys.count, bytes = (size + 7) / 8;
    uint8_t* const saved = job_.bits ? bits(queries.first) + queries.count * keys.first / 8 : nullptr;
    std::memset(mask_ + bytes, 0, sizeof(uint32_t));
    if (!job_.draws) return void(std::memcpy(mask_, saved, bytes));
    Job draw;
    std::memset(&draw, 0, __builtin_offsetof(Job, gaps));
    draw.draw = job_.draw, draw.size = size, draw.bits = mask_, draw.draws = true;
    draw.start = job_.start + batch_ * job_.batch_step + head_ * job_.head_step;
    draw.start += queries.first * job_.keys + keys.first;
    draw.gap_count = keys.count < job_.keys, draw.gaps[0] = {uint64_t(keys.count), uint64_t(job_.keys - keys.count)};
    C2D_ISA::flat(draw, 0, size);
    if (saved) std::memcpy(saved, mask_, bytes);
  }

  // A condition for the vector at `column`, in the row of the strip that starts at bit `start` of its mask.
  C2D_INLINE auto kept(uint64_t start, uint64_t column) const {
    uint32_t word;
    std::memcpy(&word, mask_ + start / 8 + column / 8, sizeof word);
    // Shifting the lanes' bits, and not the word, takes the shift out of a row's loop.
    Bits lanes;
    for (int i = 0; i < kFloats; ++i) lanes[i] = 1 << i;
    lanes <<= start % 8 + (kFloats < 8 ? column % 8 : 0);
    return (lanes & word) == lanes;
  }

 private:
  Window window(const Matrices& tensor, int64_t head, Range rows, Range columns) const {
    const int64_t matrix = batch_ * tensor.batch + head * tensor.head;
    return {tensor, matrix + rows.first * tensor.row + columns.first * tensor.column, rows.count, columns.count};
  }

  // How many of the keys causality lets this query see.
  int64_t not_ahead(int64_t query, Range keys) const {
    const int64_t count = job_.causal ? job_.first_query + query + 1 - keys.first : keys.count;
    return count < 0 ? 0 : at_most(count, keys.count);
  }

  const AttentionJob& job_;
  const int64_t batch_, head_, index_;
  uint8_t mask_[kStrip * kMostKeys / 8 + sizeof(uint32_t)];
};

// The scratch, with pitches that suit a job.
struct Blocks {
  Blocks(const AttentionJob& job, Scratch& scratch, int64_t result_size)
      : queries{scratch.queries, pitch_for(job.key_size)},
        results{scratch.results, pitch_for(result_size)},
        keys{scratch.keys, queries.pitch},
        key_gradients{scratch.key_gradients, queries.pitch},
        values{scratch.values, pitch_for(job.value_size)},
        scores{scratch.scores, pitch_for(at_most(job.keys, job.tile_keys))},
        score_gradients{scratch.score_gradients, scores.pitch},
        key_columns{scratch.key_columns, scores.pitch},
        value_columns{scratch.value_columns, scores.pitch} {}

  const Block queries, results, keys, key_gradients, values, scores, score_gradients, key_columns, value_columns;
};

// Turns a strip's scores into weights with dropout, and brings its rows' running softmax up to date.
void weigh(const Head& head, const Block scores, int64_t rows, int64_t columns, float* maxima, Floats* sums,
           const Block outputs, int64_t value_size) {
  float decays[kStrip];
  for (int64_t r = 0; r < rows; ++r) {
    Floats most = spread(maxima[r]);
    for (int64_t c = 0; c < columns; c += kFloats) most = larger(load(scores[r] + c), most);
    const float maximum = fold(most, [](Floats a, Floats b) { return larger(a, b); });
    decays[r] = maxima[r] - maximum, maxima[r] = maximum;
  }
  for (int64_t r = rows; r % kFloats; ++r) decays[r] = 0;
  for_weights<1>(decays, rows, 0, [&](int64_t r, Floats weights) { store(decays + r, weights); });
  for (int64_t r = 0; r < rows; ++r) {
    Floats sum{};
    for_weights(scores[r], columns, maxima[r], [&](int64_t c, Floats weights) {
      sum += weights;
      store(scores[r] + c, head.kept(r * columns, c) ? weights : Floats{});
    });
    sums[r] = multiply_add(sums[r], spread(decays[r]), sum);
    scale_row(outputs[r], value_size, decays[r]);
  }
}

void forward(const AttentionJob& job, int64_t task, const Blocks& blocks) {
  // The last queries come first, because causal ones have the most keys.
  const int64_t heads = job.key_heads * job.group, all_heads = job.batch * heads;
  const Range queries = part_of({0, job.queries}, job.tile_queries, (job.tasks - 1 - task) / all_heads);
  Head head(job, task % all_heads / heads, task % heads);
  if (job.bits) {
    // So that the bits of skipped keys and of padding are the same at every run.
    uint8_t* const first = head.bits(queries.first);
    std::memset(first, 0, head.bits(round_up(queries.first + queries.count, 32)) - first);
  }
  read(head.by_query(job.query, queries, job.key_size), blocks.queries, job.scale);
  blocks.results.clear(queries.count);
  float maxima[kMostQueries];
  Floats sums[kMostQueries];
  // A finite start keeps a row with no key from taking infinity from infinity.
  for (int64_t r = 0; r < queries.count; ++r) maxima[r] = -__FLT_MAX__, sums[r] = Floats{};

  for (int64_t tile = 0; tile * job.tile_keys < job.keys; ++tile) {
    const Range keys = head.seen(queries, part_of({0, job.keys}, job.tile_keys, tile));
    if (!keys.count) continue;
    read(head.by_key(job.key, keys, job.key_size), blocks.keys);
    transpose(blocks.keys, keys.count, job.key_size, blocks.key_columns);
    read(head.by_key(job.value, keys, job.value_size), blocks.values);
    for (int64_t row = 0; row < queries.count; row += kStrip) {
      const Range strip = part_of(queries, kStrip, row / kStrip), seen = head.seen(strip, keys);
      if (!seen.count) continue;
      const Block outputs = blocks.results.from(row);
      head.take_mask(strip, seen);
      head.score(strip, seen, blocks.queries.from(row), blocks.key_columns, blocks.scores);
      weigh(head, blocks.scores, strip.count, seen.count, maxima + row, sums + row, outputs, job.value_size);
      multiply({plain(blocks.scores), blocks.values, outputs, strip.count, seen.count, job.value_size, true});
    }
  }

  float* const statistics = head.statistics(queries.first);
  for (int64_t r = 0; r < queries.count; ++r) {
    const float sum = total(sums[r]);
    const double reciprocal = sum == 0 ? 0 : 1. / sum;
    statistics[2 * r] = maxima[r], statistics[2 * r + 1] = reciprocal;
    scale_row(blocks.results[r], job.value_size, reciprocal * job.draw.scale);
  }
  write(blocks.results, nullptr, head.by_query(job.output, queries, job.value_size));
}

// A task of the backward pass, by its place on each axis that job.h lists.
struct Task {
  static constexpr int kAxes = 5;
  int64_t sizes[kAxes], place[kAxes];

  void advance() {
    for (int axis = kAxes - 1; axis >= 0 && ++place[axis] == sizes[axis]; --axis) place[axis] = 0;
  }

  // Adds this task's term to a part of a gradient, after those of all earlier tasks. Null data stands for zeros.
  void add(const OrderedSum& sum, Block term, const Window& to) const {
    static const float kZeros[kMostKeys] = {};
    const bool is_zero = !term.data;
    if (is_zero) term = {const_cast<float*>(kZeros), 0};
    if (!sum.turns) return write(term, nullptr, to);
    int64_t part = 0, turn = 0, turns = 1;
    for (int axis = 0; axis < kAxes; ++axis) {
      if (sum.summed_axes >> axis & 1) {
        turn = turn * sizes[axis] + place[axis], turns *= sizes[axis];
      } else {
        part = part * sizes[axis] + place[axis];
      }
    }
    while (__atomic_load_n(sum.turns + part, __ATOMIC_ACQUIRE) != turn) sched_yield();
    Matrices partial = sum.target;
    partial.data = sum.partial, partial.dtype = DType::kFloat32;
    if (turn == turns - 1) {
      write(term, sum.partial, to);
    } else if (turn == 0 || !is_zero) {
      write(term, turn ? sum.partial : nullptr, {partial, to.offset, to.rows, to.columns});
    }
    __atomic_store_n(sum.turns + part, turn + 1, __ATOMIC_RELEASE);
  }
};

// Gives each row's gradient the softmax's and the dropout's factors, which the weights then do without. `means`
// receives the weighted mean of the weights' gradients, with the first of those factors.
void normalise(const AttentionJob& job, const float* statistics, int64_t rows, const Block outputs,
               const Block gradients, float* means) {
  for (int64_t r = 0; r < rows; ++r) {
    Floats sum{};
    for (int64_t c = 0; c < job.value_size; c += kFloats) {
      sum = multiply_add(load(outputs[r] + c), load(gradients[r] + c), sum);
    }
    means[r] = total(sum) * statistics[2 * r + 1];
    scale_row(gradients[r], job.value_size, statistics[2 * r + 1] * job.draw.scale);
  }
}

// Turns a strip's scores into weights with dropout, and the gradients of those into the gradients of the scores.
void differentiate(const Head& head, const Block scores, const Block gradients, int64_t rows, int64_t columns,
                   const float* statistics, const float* means) {
  for (int64_t r = 0; r < rows; ++r) {
    const float mean = means[r];
    for_weights(scores[r], columns, statistics[2 * r], [&](int64_t c, Floats weights) {
      const auto kept = head.kept(r * columns, c);
      const Floats gradient = load(gradients[r] + c);
      store(scores[r] + c, kept ? weights : Floats{});
      store(gradients[r] + c, weights * ((kept ? gradient : Floats{}) - mean));
    });
  }
}

void backward(const AttentionBackwardJob& all, const Task& task, const Blocks& blocks) {
  const AttentionJob& job = all.forward;
  Head head(job, task.place[0], task.place[1] * job.group + task.place[4]);
  // The last keys come first. Then so do the tiles that causality or padding shortens, which never wait for long ones.
  const Range queries = part_of({0, job.queries}, job.tile_queries, task.place[2]);
  const Range tile = part_of({0, job.keys}, job.tile_keys, task.sizes[3] - 1 - task.place[3]);
  const Range keys = head.seen(queries, tile);
  const int64_t key_size = job.key_size, value_size = job.value_size;
  const bool keeps_scores = all.mask.target.data;
  // The values are needed only as columns, and the queries only a strip at a time. The rest of their room is used too.
  const Block value_gradients = blocks.values, gradients{blocks.queries[kStrip], blocks.values.pitch};
  const Block outputs = gradients.from(kStrip);

  if (keys.count) {
    read(head.by_key(job.key, keys, key_size), blocks.keys);
    transpose(blocks.keys, keys.count, key_size, blocks.key_columns);
    read(head.by_key(job.value, keys, value_size), blocks.values);
    transpose(blocks.values, keys.count, value_size, blocks.value_columns);
    blocks.key_gradients.clear(tile.count), value_gradients.clear(tile.count);
  }
  for (int64_t row = 0; keys.count && row < queries.count; row += kStrip) {
    const Range strip = part_of(queries, kStrip, row / kStrip), seen = head.seen(strip, keys);
    const int64_t rows = strip.count, columns = seen.count;
    const Block results = blocks.results.from(row), score_gradients = blocks.score_gradients.from(keeps_scores * row);
    if (keeps_scores && columns < tile.count) score_gradients.clear(rows);
    if (!columns) {
      results.clear(rows);
      continue;
    }
    const float* const statistics = head.statistics(strip.first);
    float means[kStrip];
    read(head.by_query(job.query, strip, key_size), blocks.queries, job.scale);
    read(head.by_query(job.output, strip, value_size), outputs);
    read(head.by_query(all.output, strip, value_size), gradients);
    normalise(job, statistics, rows, outputs, gradients, means);
    head.take_mask(strip, seen);
    head.score(strip, seen, blocks.queries, blocks.key_columns, blocks.scores);
    head.dot({plain(gradients), blocks.value_columns, score_gradients, rows, value_size, columns, false});
    differentiate(head, blocks.scores, score_gradients, rows, columns, statistics, means);
    multiply({transposed(blocks.scores), gradients, value_gradients, columns, rows, value_size, true});
    multiply({transposed(score_gradients), blocks.queries, blocks.key_gradients, columns, rows, key_size, true});
    multiply({plain(score_gradients), blocks.keys, results, rows, columns, key_size, false});
    for (int64_t r = 0; r < rows; ++r) scale_row(results[r], key_size, job.scale);
  }

  const auto term = [&](Block block) { return keys.count ? block : Block{}; };
  task.add(all.query, term(blocks.results), head.by_query(all.query.target, queries, key_size));
  task.add(all.key, term(blocks.key_gradients), head.by_key(all.key.target, tile, key_size));
  task.add(all.value, term(value_gradients), head.by_key(all.value.target, tile, value_size));
  if (!keeps_scores) return;
  const Matrices& mask = all.mask.target;
  if (mask.row) return task.add(all.mask, term(blocks.score_gradients), head.by_score(mask, queries, tile));
  const float one = 1;
  for (int64_t row = 0; keys.count && row < queries.count; row += kStrip) {
    const int64_t rows = at_most(kStrip, queries.count - row);
    multiply({{&one, 0, 0}, blocks.score_gradients.from(row), blocks.scores, 1, rows, tile.count, row > 0});
  }
  task.add(all.mask, term(blocks.scores), head.by_score(mask, {0, 1}, tile));
}

}  // namespace

void C2D_ISA::attention(const AttentionJob& job, int64_t begin, int64_t end, AttentionScratch& scratch) {
  const Blocks blocks(job, reinterpret_cast<Scratch&>(scratch), job.value_size);
  for (int64_t task = begin; task < end; ++task) forward(job, task, blocks);
}

void C2D_ISA::attention_backward(const AttentionBackwardJob& all, int64_t begin, int64_t end,
                                 AttentionScratch& scratch) {
  const AttentionJob& job = all.forward;
  const Blocks blocks(job, reinterpret_cast<Scratch&>(scratch), job.key_size);
  const int64_t query_tiles = parts_in(job.queries, job.tile_queries), key_tiles = parts_in(job.keys, job.tile_keys);
  Task task{{job.batch, job.key_heads, query_tiles, key_tiles, job.group}, {}};
  for (int64_t axis = Task::kAxes - 1, rest = begin; axis >= 0; rest /= task.sizes[axis--]) {
    task.place[axis] = rest % task.sizes[axis];
  }
  for (; begin < end; ++begin, task.advance()) backward(all, task, blocks);
}

}  // namespace c2dropout
