// Softmax or geometric attention for the live queries, with dropout, forward and backward.
//
// A task is one head of some sequences. It takes their queries a tile at a time, against all keys.
// The backward pass works the weights out again.

#include "functions.h"
#include "products.h"
#include "threads.h"

namespace sut {
namespace {

constexpr Size kTile = 48, kMostRuns = 32;
constexpr float kHidden = -1e30f;

enum Input {
  kLive, kStart, kSeeds, kQueries, kKeys, kValues, kMask, kRelative, kDirections,
  kDocuments, kInputCount,
};

struct Problem {
  const Array* inputs;
  Size batch, length, k, heads, kv_heads, dim, positions, offsets, start;
  bool causal, geometric;
  std::uint32_t dropout_threshold;
  float dropout_scale;

  explicit Problem(const Call& call) : inputs(call.inputs.data()) {
    const Array &queries = inputs[kQueries], &keys = inputs[kKeys], &relative = inputs[kRelative];
    Require(queries.type == Type::kFloat && queries.rank == 5 && queries.size > 0,
            "queries to be [batch, length, k, heads, head_dim], each above 0");
    batch = queries.shape[0], length = queries.shape[1], k = queries.shape[2];
    heads = queries.shape[3], dim = queries.shape[4];
    kv_heads = keys.rank > 2 ? keys.shape[keys.rank - 2] : 0;
    Require(kv_heads > 0 && heads % kv_heads == 0, "keys to have heads that divide the queries'");
    positions = inputs[kMask].rank == 2 ? inputs[kMask].shape[1] : 0;
    offsets = relative.rank == 3 ? relative.shape[2] : 0;
    Require(inputs[kLive].Is(Type::kBool, {batch, length}), "live to be [batch, length]");
    Require(inputs[kMask].Is(Type::kBool, {batch, positions}), "mask to be [batch, positions]");
    Require(inputs[kStart].Is(Type::kInt, {}), "start to be an integer");
    Require(inputs[kSeeds].absent() || inputs[kSeeds].Is(Type::kInt, {batch, length}),
            "seeds to be [batch, length]");
    Require(relative.absent() || (offsets % 2 && relative.Is(Type::kFloat, {heads, dim, offsets})),
            "relative to be [heads, head_dim, offsets], with an odd number of offsets");
    geometric = !inputs[kDirections].absent();
    Require(!geometric ||
                (!offsets && inputs[kDirections].Is(Type::kFloat, {batch, length, 2, heads})),
            "directions to be [batch, length, 2, heads], and not to come with relative");
    Require(keys.Is(Type::kFloat, {batch, positions, kv_heads, dim}),
            "keys to be [batch, positions, kv_heads, head_dim]");
    Require(inputs[kValues].IsLike(keys), "values to be like keys");
    Require(inputs[kDocuments].absent() || inputs[kDocuments].Is(Type::kInt, {batch, positions}),
            "documents to be [batch, positions]");
    start = *inputs[kStart].As<std::int32_t>();
    causal = call.settings[0];
    dropout_threshold = call.settings[1];
    dropout_scale = Load<float>(call.settings + 2);
  }

  Size Group() const { return heads / kv_heads; }  // The query heads that share a key.
  Size Macs() const { return 4 * batch * length * k * heads * dim * (positions + offsets); }
};

// One head, with the matrices that it needs in the thread's scratch space.
class Head {
 public:
  Head(const Problem& problem, Size head) : p_(problem), head_(head) {
    const Size dim = RoundUp(p_.dim, kLanes), positions = RoundUp(p_.positions, kLanes);
    const Size offsets = RoundUp(p_.offsets, kLanes);
    // Rows by offset have a margin, since a vector of keys may reach past either end.
    const Size margined = offsets + 2 * kLanes;
    const struct {
      Matrix& matrix;
      Size height, stride;
    } parts[] = {
        {keys_, positions, dim},      {values_, positions, dim},   {keys_t_, dim, positions},
        {values_t_, dim, positions},  {d_keys_, positions, dim},   {d_values_, positions, dim},
        {table_, dim, offsets},       {table_t_, offsets, dim},    {q_, kTile, dim},
        {y_, kTile, dim},             {weights_, kTile, positions}, {d_scores_, kTile, positions},
        {by_offset_, kTile + 1, margined}, {real_, 1, positions}, {documents_, 1, positions},
        {matches_, p_.geometric ? kTile : 0, positions},
    };
    Size floats = 0;
    for (const auto& part : parts) floats += part.height * part.stride;
    float* at = Scratch(floats);
    for (const auto& part : parts) {
      part.matrix = {at, part.stride};
      at += part.height * part.stride;
    }
    by_offset_.at += kLanes;
    for (Size d = 0; p_.offsets && d < p_.dim; ++d) {
      Copy(table_[d], p_.inputs[kRelative].As() + (head * p_.dim + d) * p_.offsets, p_.offsets);
    }
  }

  void Forward(Size sequence, float* y) {
    ForEachTile(sequence, y, nullptr, [&] {
      if (p_.inputs[kSeeds].size) Drop(weights_);
      Multiply(y_, weights_, values_, count_, reach_, p_.dim);
      for (Size r = 0; r < count_; ++r) Copy(y + rows_[r].place, y_[r], p_.dim);
    });
  }

  void BeginBackward() { CopyTransposed(table_t_, table_.at, table_.stride, p_.dim, p_.offsets); }

  // The gradient of the table, as [offsets, head_dim], is added to `d_table`.
  void Backward(Size sequence, const float* dy, float* dq, const Array& dk, const Array& dv,
                Matrix d_table, float* d_directions) {
    for (Size i = 0; p_.geometric && i < p_.length; ++i) {
      for (const Side side : {kRight, kLeft}) {
        d_directions[DirectionPlace(sequence * p_.length + i, side)] = 0;
      }
    }
    Clear(d_keys_.at, p_.positions * d_keys_.stride);
    Clear(d_values_.at, p_.positions * d_values_.stride);
    ForEachTile(sequence, dq, dy, [&] {
      for (Size r = 0; r < count_; ++r) Copy(y_[r], dy + rows_[r].place, p_.dim);
      Multiply(d_scores_, y_, values_t_, count_, p_.dim, RoundUp(reach_, kLanes));
      if (p_.inputs[kSeeds].size) Drop(d_scores_);
      p_.geometric ? PullBackNearestMatch(d_directions) : PullBackSoftmax();
      if (p_.inputs[kSeeds].size) Drop(weights_);
      Multiply(d_values_, weights_.Transposed(), y_, reach_, count_, p_.dim, true);
      Multiply(d_keys_, d_scores_.Transposed(), q_, reach_, count_, p_.dim, true);
      Multiply(y_, d_scores_, keys_, count_, reach_, p_.dim);
      if (p_.offsets) {
        CollectByOffset();
        Multiply(y_, by_offset_, table_t_, count_, p_.offsets, p_.dim, true);
        Multiply(d_table, by_offset_.Transposed(), q_, p_.offsets, count_, p_.dim, true);
      }
      for (Size r = 0; r < count_; ++r) Scale(dq + rows_[r].place, y_[r], p_.dim, scale_);
    });
    for (Size j = 0; j < p_.positions; ++j) {
      const Size place = ((sequence * p_.positions + j) * p_.kv_heads + kv_head_) * p_.dim;
      const bool follows = head_ % p_.Group();  // Earlier heads of its group have written there.
      CopyOrAdd(dk.As() + place, d_keys_[j], p_.dim, dk.adds || follows);
      CopyOrAdd(dv.As() + place, d_values_[j], p_.dim, dv.adds || follows);
    }
  }

 private:
  struct Query {
    Size place, token, slot, position;
    std::int32_t document;
  };
  enum Side { kRight, kLeft };

  // Calls `finish` with the weights of each tile. Given `dy`, it clears dead rows of `result`.
  template <class Finish>
  void ForEachTile(Size sequence, float* result, const float* dy, const Finish& finish) {
    const bool *live = p_.inputs[kLive].As<bool>(), backward = dy;
    bool has_keys = false;
    auto flush = [&] {
      if (!std::exchange(has_keys, true)) ReadKeys(sequence, backward);
      Weigh();
      finish();
      count_ = 0;
    };
    for (Size i = 0, token = sequence * p_.length; i < p_.length; ++i, ++token) {
      for (Size slot = 0; slot < p_.k; ++slot) {
        const Size place = ((token * p_.k + slot) * p_.heads + head_) * p_.dim;
        if (live[token]) {
          Scale(q_[count_], p_.inputs[kQueries].As() + place, p_.dim, scale_);
          // Rows come from memory while a tile is worked on.
          Prefetch(result + place, p_.dim);
          if (backward) Prefetch(dy + place, p_.dim);
          Prefetch(p_.inputs[kQueries].As() + place + kTile * p_.heads * p_.dim, p_.dim);
          rows_[count_++] = {place, token, slot, p_.start + i, Document(sequence, p_.start + i)};
          if (count_ == kTile) flush();
        } else if (backward) {
          Clear(result + place, p_.dim);
        }
      }
    }
    if (count_) flush();
  }

  // Up to the last real position. Others become zeros, whatever they held.
  void ReadKeys(Size sequence, bool backward) {
    const bool* mask = p_.inputs[kMask].As<bool>() + sequence * p_.positions;
    for (filled_ = p_.positions; filled_ && !mask[filled_ - 1];) --filled_;
    Clear(real_.at, real_.stride);
    for (Size j = 0; j < filled_; ++j) {
      Store(documents_.at + j, Document(sequence, j));
      if ((real_.at[j] = mask[j])) {
        const Size place = ((sequence * p_.positions + j) * p_.kv_heads + kv_head_) * p_.dim;
        Copy(keys_[j], p_.inputs[kKeys].As() + place, p_.dim);
        Copy(values_[j], p_.inputs[kValues].As() + place, p_.dim);
      } else {
        Clear(keys_[j], p_.dim), Clear(values_[j], p_.dim);
      }
    }
    CopyTransposed(keys_t_, keys_.at, keys_.stride, filled_, p_.dim);
    if (backward) CopyTransposed(values_t_, values_.at, values_.stride, filled_, p_.dim);
  }

  std::int32_t Document(Size sequence, Size position) const {
    const auto* all = p_.inputs[kDocuments].As<std::int32_t>();
    return all ? all[sequence * p_.positions + std::clamp<Size>(position, 0, p_.positions - 1)] : 0;
  }

  // Which keys, from j on, a query sees.
  Ints Visible(const Query& query, Size j) const {
    const std::int32_t last = p_.causal ? query.position : p_.positions;
    const Ints is_own = Load<Ints>(documents_.at + j) == query.document;
    return (Load(real_.at + j) != 0) & (Counting(j) <= last) & is_own;
  }

  // Where a row by offset has the keys from j on, if any of them lies within the window.
  Size OffsetColumn(const Query& query, Size j) const {
    return std::clamp<Size>(j - query.position + p_.offsets / 2, -kLanes, p_.offsets);
  }

  // A query that sees nothing gets no weights.
  void Weigh() {
    reach_ = p_.causal ? std::clamp<Size>(rows_[count_ - 1].position + 1, 0, filled_) : filled_;
    Multiply(weights_, q_, keys_t_, count_, p_.dim, RoundUp(reach_, kLanes));
    p_.geometric ? NearestMatch() : Softmax();
  }

  // From scores to weights, with the relative term.
  void Softmax() {
    if (p_.offsets) Multiply(by_offset_, q_, table_, count_, p_.dim, p_.offsets);
    const std::int32_t window = p_.offsets / 2;
    // Each pass takes all rows, so that the processor can work on several at once.
    float by_row[kTile];
    for (Size r = 0; r < count_; ++r) {
      const float* term = by_offset_[r];
      Vector highest = Splat(kHidden);
      for (Size j = 0; j < reach_; j += kLanes) {
        Vector score = Load(weights_[r] + j);
        if (p_.offsets) {
          const Ints offset = Counting(j - rows_[r].position);
          score += offset <= -window  ? Splat(term[0])
                   : offset >= window ? Splat(term[2 * window])
                                      : Load(term + OffsetColumn(rows_[r], j));
        }
        score = Visible(rows_[r], j) ? score : Splat(-INFINITY);
        highest = score > highest ? score : highest;
        Store(weights_[r] + j, score);
      }
      by_row[r] = Fold(highest, [](Vector a, Vector b) { return a > b ? a : b; })[0];
    }
    for (Size r = 0; r < count_; ++r) {
      Vector mass = {};
      for (Size j = 0; j < reach_; j += kLanes) {
        const Vector weight = Exp(Load(weights_[r] + j) - by_row[r]);
        mass += weight;
        Store(weights_[r] + j, weight);
      }
      by_row[r] = Total(mass)[0];
    }
    for (Size r = 0; r < count_; ++r) {
      const float scale = by_row[r] == 0 ? 0 : 1 / by_row[r];
      Scale(weights_[r], weights_[r], RoundUp(reach_, kLanes), scale);
    }
  }

  Size DirectionPlace(Size token, Side side) const { return (token * 2 + side) * p_.heads + head_; }

  // From scores to weights, as `nearest_match` in geometric.py.
  void NearestMatch() {
    const float* directions = p_.inputs[kDirections].As();
    for (Size r = 0; r < count_; ++r) {
      const Vector right = Splat(directions[DirectionPlace(rows_[r].token, kRight)]);
      const Vector left = Splat(directions[DirectionPlace(rows_[r].token, kLeft)]);
      for (Size j = 0; j < reach_; j += kLanes) {
        const Ints offset = Counting(j - rows_[r].position);
        const Vector match = Logistic(Load(weights_[r] + j) + (offset > 0 ? right : left));
        const Ints offered = Visible(rows_[r], j) & (offset != 0);
        Store(matches_[r] + j, offered ? match : Vector{});
        Store(weights_[r] + j, Vector{});
      }
    }
    for (Size r = 0; r < count_; ++r) {
      const Size own = std::clamp<Size>(rows_[r].position, -1, reach_);
      float unmatched = 1;
      auto offer = [&](Size j) {
        weights_[r][j] = unmatched * matches_[r][j];
        unmatched *= 1 - matches_[r][j];
      };
      for (Size distance = 1; distance <= std::max(own, reach_ - 1 - own); ++distance) {
        if (own + distance < reach_) offer(own + distance);
        if (own - distance >= 0) offer(own - distance);
      }
    }
  }

  // A better match raises a key's own weight, and lowers those of all farther keys.
  void PullBackNearestMatch(float* d_directions) {
    for (Size r = 0; r < count_; ++r) {
      const Size own = std::clamp<Size>(rows_[r].position, -1, reach_);
      float farther = 0, right = 0, left = 0;
      auto pull_back = [&](Size j) {
        const float share = weights_[r][j] * d_scores_[r][j];
        farther += share;
        return d_scores_[r][j] = share - matches_[r][j] * farther;
      };
      for (Size distance = std::max(own, reach_ - 1 - own); distance > 0; --distance) {
        if (own - distance >= 0) left += pull_back(own - distance);
        if (own + distance < reach_) right += pull_back(own + distance);
      }
      if (0 <= own && own < reach_) d_scores_[r][own] = 0;
      d_directions[DirectionPlace(rows_[r].token, kRight)] += right;
      d_directions[DirectionPlace(rows_[r].token, kLeft)] += left;
    }
  }

  // As `survives` in hashing.py, with the counter that `dropout` gives head, slot and position.
  void Drop(Matrix x) const {
    for (Size r = 0; r < count_; ++r) {
      const std::uint32_t seed = p_.inputs[kSeeds].As<std::uint32_t>()[rows_[r].token];
      const std::uint32_t before = (head_ * p_.k + rows_[r].slot) * p_.positions;
      for (Size j = 0; j < reach_; j += kLanes) {
        const Bits bits = seed + (Bits(Counting(j)) + before) * 0x9E3779B9u;
        const Ints kept = (bits ^ bits >> 15) * 0x85EBCA6Bu >= p_.dropout_threshold;
        Store(x[r] + j, kept ? Load(x[r] + j) * p_.dropout_scale : Vector{});
      }
    }
  }

  // From the weights' gradient to the scores'.
  void PullBackSoftmax() {
    float mean[kTile];
    for (Size r = 0; r < count_; ++r) mean[r] = Dot(weights_[r], d_scores_[r], reach_);
    for (Size r = 0; r < count_; ++r) {
      for (Size j = 0; j < reach_; j += kLanes) {
        Store(d_scores_[r] + j, Load(weights_[r] + j) * (Load(d_scores_[r] + j) - mean[r]));
      }
    }
  }

  // The gradient of the products by offset. The first and last serve all keys beyond the window.
  void CollectByOffset() {
    const std::int32_t window = p_.offsets / 2;
    for (Size r = 0; r < count_; ++r) {
      float* term = by_offset_[r];
      Clear(term, RoundUp(p_.offsets, kLanes));
      Vector before = {}, after = {};
      for (Size j = 0; j < reach_; j += kLanes) {
        const Vector gradient = Load(d_scores_[r] + j);
        const Ints offset = Counting(j - rows_[r].position);
        before += offset <= -window ? gradient : Vector{};
        after += offset >= std::max(window, 1) ? gradient : Vector{};
        Store(term + OffsetColumn(rows_[r], j), gradient);
      }
      term[2 * window] = Total(after)[0];
      term[0] = Total(window ? before : before + after)[0];
    }
  }

  const Problem& p_;
  const Size head_, kv_head_ = head_ / p_.Group();
  const float scale_ = 1 / std::sqrt(float(p_.dim));
  // A name that ends in _t is a transpose.
  Matrix keys_, values_, keys_t_, values_t_, d_keys_, d_values_, table_, table_t_;
  Matrix q_, y_, weights_, d_scores_, by_offset_, real_, documents_, matches_;
  Query rows_[kTile];
  Size count_ = 0;              // Of the tile's queries.
  Size filled_ = 0, reach_ = 0;  // The keys that were read, and those that the tile may see.
};

}  // namespace

// The settings are whether it is causal, and dropout's threshold and scale.
void Attention(const Call& call) {
  call.RequireCounts(kInputCount, 1, 3);
  const Problem p(call);
  Require(call.results[0].IsLike(call.inputs[kQueries]), "y to be like queries");
  const Size threads = ThreadsFor(call.pool, p.Macs()), runs = std::min(p.batch, 4 * threads);
  RunTasks(call.pool, threads, runs * p.heads, [&](Size task, bool) {
    const Size run = task / p.heads;
    Head head(p, task % p.heads);
    for (Size s = p.batch * run / runs; s < p.batch * (run + 1) / runs; ++s) {
      head.Forward(s, call.results[0].As());
    }
  });
}

// From the same inputs and dy, to the gradients of queries, keys, values, relative and directions.
void AttentionGradient(const Call& call) {
  call.RequireCounts(kInputCount + 1, 5, 3);
  const Problem p(call);
  const std::vector<Array>&inputs = call.inputs, &results = call.results;
  Require(inputs.back().IsLike(inputs[kQueries]), "y to be like queries");
  Require(results[0].IsLike(inputs[kQueries]) && results[1].IsLike(inputs[kKeys]) &&
              results[2].IsLike(inputs[kValues]) && results[3].IsLike(inputs[kRelative]) &&
              results[4].IsLike(inputs[kDirections]),
          "each gradient to be like its input");
  const Size runs = std::min(Ceil(p.batch * p.length, 64), std::min(p.batch, kMostRuns));
  const Size table = p.offsets * p.dim;
  const Buffer<float> d_tables(runs * p.heads * table, 0);
  RunTasks(call.pool, ThreadsFor(call.pool, p.Macs()), runs * p.kv_heads, [&](Size task, bool) {
    const Size run = task / p.kv_heads;
    // The heads of a group add to the same keys' gradients, so they take turns.
    for (Size turn = task * p.Group(); turn < (task + 1) * p.Group(); ++turn) {
      Head head(p, turn % p.heads);
      head.BeginBackward();
      for (Size s = p.batch * run / runs; s < p.batch * (run + 1) / runs; ++s) {
        head.Backward(s, inputs.back().As(), results[0].As(), results[1], results[2],
                      {d_tables.data() + turn * table, p.dim}, results[4].As());
      }
    }
  });
  for (Size run = 1; run < runs; ++run) {
    Add(d_tables.data(), d_tables.data() + run * p.heads * table, p.heads * table);
  }
  for (Size head = 0; head < p.heads; ++head) {
    for (Size d = 0; d < p.dim; ++d) {
      for (Size offset = 0; offset < p.offsets; ++offset) {
        float& total = results[3].As()[head * table + d * p.offsets + offset];
        total = d_tables[head * table + offset * p.dim + d] + (results[3].adds ? total : 0);
      }
    }
  }
}

}  // namespace sut
