// Writing to a KV cache in place, and attention of one token in each sequence to such a cache.
//
// A task is some heads of one sequence. It reads each entry where it lies, and only once.

#include "functions.h"
#include "products.h"
#include "threads.h"

namespace sut {
namespace {

enum Input {
  kLive, kStart, kQueries, kKeys, kValues, kMask, kEntries, kRelative, kDirections, kInputCount,
};

Vector Widened(const float* source, Size count) { return LoadFirst(source, count); }

Vector Widened(const std::uint16_t* source, Size count) {
  using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
  Halves halves = {};
  count >= kLanes ? void(halves = Load<Halves>(source)) : void(std::memcpy(&halves, source, 2 * count));
  return Vector(__builtin_convertvector(halves, Bits) << 16);
}

// Lane j of the result is the total of vector j.
__attribute__((always_inline)) inline Vector Totals(Vector (&x)[kLanes]) {
#pragma GCC unroll 4
  for (Size half = kLanes / 2; half; half /= 2) {
#pragma GCC unroll 8
    for (Size i = 0; i < half; ++i) {
      x[i] = Zip<0>(x[i], x[i + half], EachLane()) + Zip<kLanes / 2>(x[i], x[i + half], EachLane());
    }
  }
  return x[0];
}

struct Problem {
  const Array* inputs;
  Size batch, k, heads, kv_heads, dim, positions, offsets, window;
  bool causal;

  explicit Problem(const Call& call) : inputs(call.inputs.data()) {
    const Array &queries = inputs[kQueries], &keys = inputs[kKeys], &relative = inputs[kRelative];
    Require(queries.type == Type::kFloat && queries.rank == 5 && queries.size > 0 &&
                queries.shape[1] == 1,
            "queries to be [batch, 1, k, heads, head_dim], each above 0");
    batch = queries.shape[0], k = queries.shape[2], heads = queries.shape[3], dim = queries.shape[4];
    Require((keys.type == Type::kFloat || keys.type == Type::kBfloat16) && keys.rank == 3 &&
                keys.size > 0 && heads % keys.shape[1] == 0 && keys.shape[2] == dim,
            "keys to be [entries, kv_heads, head_dim], with heads that divide the queries'");
    Require(inputs[kValues].IsLike(keys), "values to be like keys");
    kv_heads = keys.shape[1];
    positions = inputs[kMask].rank == 2 ? inputs[kMask].shape[1] : 0;
    offsets = relative.rank == 3 ? relative.shape[2] : 0;
    Require(inputs[kLive].Is(Type::kBool, {batch, 1}) && inputs[kStart].Is(Type::kInt, {batch, 1}),
            "live and start to be [batch, 1]");
    Require(inputs[kMask].Is(Type::kBool, {batch, positions}) &&
                inputs[kEntries].Is(Type::kInt, {batch, positions}),
            "mask and entries to be [batch, positions]");
    Require(relative.absent() || (offsets % 2 && relative.Is(Type::kFloat, {heads, dim, offsets})),
            "relative to be [heads, head_dim, offsets], with an odd number of offsets");
    Require(inputs[kDirections].absent() ||
                (call.settings[0] && inputs[kDirections].Is(Type::kFloat, {batch, 1, 2, heads})),
            "directions to be [batch, 1, 2, heads], and causal");
    causal = call.settings[0];
    window = call.settings[1] < 0 ? Size(1) << 40 : call.settings[1];
  }
};

template <class Number>
class Task {
 public:
  Task(const Problem& p, Size sequence, Size first_head, Size last_head)
      : p_(p), sequence_(sequence), first_head_(first_head), last_head_(last_head) {
    const Size last = std::min(p.positions - 1, own_ + (p.causal ? 0 : p.window));
    const bool* mask = p.inputs[kMask].As<bool>() + sequence * p.positions;
    const auto* entries = p.inputs[kEntries].As<std::int32_t>() + sequence * p.positions;
    for (Size j = std::max<Size>(0, own_ - p.window); j <= last; ++j) {
      const Size entry = std::clamp<Size>(entries[j], 0, p.inputs[kKeys].shape[0] - 1);
      places_[seen_] = j, starts_[seen_] = entry * p.kv_heads * p.dim;
      seen_ += mask[j];
    }
    // Spare lanes repeat the last entry, and get no weight.
    stride_ = RoundUp(seen_, kLanes);
    if (seen_) std::fill(&starts_[seen_], &starts_[stride_], starts_[seen_ - 1]);
    weights_ = Scratch((last_head - first_head) * Group() * p.k * stride_);
  }

  void Run(float* y) {
    const float *q = p_.inputs[kQueries].As(), scale = 1 / std::sqrt(float(p_.dim));
    ForEachBlock(kKeys, [&](const Number* keys, const Size* starts, Size place, float* scores) {
      Vector sums[kLanes] = {};
      ForEachVector([&](Size d, Size count) {
        const Vector query = LoadFirst(q + place + d, count);
#pragma GCC unroll 16
        for (Size j = 0; j < kLanes; ++j) sums[j] += query * Widened(keys + starts[j] + d, count);
      });
      Store(scores, scale * Totals(sums));
    });
    ForEachQuery([&](Size head, Size place, float* scores) {
      if (p_.offsets) AddRelative(head, q + place, scale, scores);
      p_.inputs[kDirections].absent() ? Softmax(scores) : NearestMatch(head, scores);
      Clear(y + place, p_.dim);
    });
    ForEachBlock(kValues, [&](const Number* values, const Size* starts, Size place, float* weights) {
      ForEachVector([&](Size d, Size count) {
        Vector sums[2] = {LoadFirst(y + place + d, count), {}};
#pragma GCC unroll 16
        for (Size j = 0; j < kLanes; ++j) {
          sums[j % 2] = MulAdd(weights[j], Widened(values + starts[j] + d, count), sums[j % 2]);
        }
        StoreFirst(y + place + d, sums[0] + sums[1], count);
      });
    });
  }

 private:
  Size Group() const { return p_.heads / p_.kv_heads; }

  // With a whole vector's count as a constant, the compiler leaves out the tests of it.
  template <class Visit>
  __attribute__((always_inline)) void ForEachVector(const Visit& visit) const {
    Size d = 0;
    for (; d + kLanes <= p_.dim; d += kLanes) visit(d, kLanes);
    if (d < p_.dim) visit(d, p_.dim - d);
  }

  // `visit` gets its head, its place among the queries, and its row of weights.
  template <class Visit>
  void ForEachQuery(const Visit& visit) const {
    float* weights = weights_;
    for (Size head = first_head_ * Group(); head < last_head_ * Group(); ++head) {
      for (Size slot = 0; slot < p_.k; ++slot, weights += stride_) {
        visit(head, ((sequence_ * p_.k + slot) * p_.heads + head) * p_.dim, weights);
      }
    }
  }

  void AskFor(Input input, Size j, Size head) const {
    const Number* entries = p_.inputs[input].As<Number>() + head * p_.dim;
    for (Size i = j; i < std::min(seen_, j + kLanes); ++i) {
      for (Size d = 0; d < p_.dim; d += 64 / sizeof(Number)) {
        __builtin_prefetch(entries + starts_[i] + d, 0, 2);
      }
    }
  }

  // Each query meets a vector's worth of entries, while the next come from memory.
  template <class Visit>
  __attribute__((flatten)) void ForEachBlock(Input input, const Visit& visit) const {
    const Size group = Group();
    for (Size j = 0; j < seen_; j += kLanes) {
      float* weights = weights_ + j;
      for (Size own = first_head_; own < last_head_; ++own) {
        const Number* entries = p_.inputs[input].As<Number>() + own * p_.dim;
        if (j + kLanes < seen_) {
          AskFor(input, j + kLanes, own);
        } else if (input == kKeys) {
          AskFor(kValues, 0, own);
        }
        for (Size head = own * group; head < (own + 1) * group; ++head) {
          for (Size slot = 0; slot < p_.k; ++slot, weights += stride_) {
            const Size place = ((sequence_ * p_.k + slot) * p_.heads + head) * p_.dim;
            visit(entries, &starts_[j], place, weights);
          }
        }
      }
    }
  }

  void AddRelative(Size head, const float* query, float scale, float* scores) const {
    const float* table = p_.inputs[kRelative].As() + head * p_.dim * p_.offsets;
    const Size reach = p_.offsets / 2, used = p_.causal ? reach + 1 : p_.offsets;
    const Buffer<float> by_offset(RoundUp(used, kLanes));
    for (Size o = 0; o < used; o += kLanes) {
      Vector sums = {};
      for (Size d = 0; d < p_.dim; ++d) {
        sums = MulAdd(query[d], LoadFirst(table + d * p_.offsets + o, used - o), sums);
      }
      Store(&by_offset[o], scale * sums);
    }
    for (Size j = 0; j < seen_; ++j) {
      scores[j] += by_offset[std::clamp(places_[j] - own_, -reach, reach) + reach];
    }
  }

  void Softmax(float* scores) const {
    std::fill(scores + seen_, scores + stride_, -INFINITY);
    Vector highest = Splat(-1e30f), mass = {};
    auto higher = [](Vector a, Vector b) { return a > b ? a : b; };
    for (Size j = 0; j < seen_; j += kLanes) highest = higher(Load(scores + j), highest);
    highest = Fold(highest, higher);
    for (Size j = 0; j < seen_; j += kLanes) {
      const Vector weight = Exp(Load(scores + j) - highest);
      mass += weight;
      Store(scores + j, weight);
    }
    const float total = Total(mass)[0];
    Scale(scores, scores, stride_, total == 0 ? 0 : 1 / total);
  }

  // As `nearest_match` in nearest_match.py, where all other keys lie to the left.
  void NearestMatch(Size head, float* scores) const {
    const float left = p_.inputs[kDirections].As()[(sequence_ * 2 + 1) * p_.heads + head];
    for (Size j = 0; j < seen_; j += kLanes) Store(scores + j, Logistic(Load(scores + j) + left));
    std::fill(scores + seen_, scores + stride_, 0);
    float unmatched = 1;
    for (Size j = seen_ - 1; j >= 0; --j) {
      const float match = places_[j] == own_ ? 0 : scores[j];
      scores[j] = unmatched * match;
      unmatched *= 1 - match;
    }
  }

  const Problem& p_;
  const Size sequence_, first_head_, last_head_;  // Heads of the keys.
  const Size own_ = p_.inputs[kStart].As<std::int32_t>()[sequence_];
  // Of the keys that the token sees: their positions, and where they begin in the cache.
  const Buffer<Size> places_{p_.positions + 1}, starts_{p_.positions + kLanes + 1};
  Size seen_ = 0, stride_;
  float* weights_;
};

}  // namespace

// The settings are whether it is causal, and the window or -1.
void CachedAttention(const Call& call) {
  call.RequireCounts(kInputCount, 1, 2);
  const Problem p(call);
  Require(call.results[0].IsLike(call.inputs[kQueries]), "y to be like queries");
  const LiveTokens live(call.inputs[kLive]);
  const Size threads = ThreadsFor(call.pool, 4 * live.count() * p.k * p.heads * p.dim * p.positions);
  const Size parts = std::min(p.kv_heads, Ceil(threads, std::max<Size>(1, live.count())));
  RunTasks(call.pool, threads, live.count() * parts, [&](Size task, bool) {
    const Size sequence = live.places[task / parts], part = task % parts;
    const Size first = p.kv_heads * part / parts, last = p.kv_heads * (part + 1) / parts;
    if (call.inputs[kKeys].type == Type::kFloat) {
      Task<float>(p, sequence, first, last).Run(call.results[0].As());
    } else {
      Task<std::uint16_t>(p, sequence, first, last).Run(call.results[0].As());
    }
  });
}

// From the mask, each token's entry, the new keys and values and the cache's, to the cache's again.
void StoreEntries(const Call& call) {
  call.RequireCounts(6, 2, 1);
  const Array &mask = call.inputs[0], &entries = call.inputs[1];
  Require(mask.type == Type::kBool && entries.type == Type::kInt && entries.size == mask.size,
          "an entry for each token");
  const LiveTokens live(mask);
  for (Size part = 0; part < 2; ++part) {
    const Array &rows = call.inputs[2 + part], &cache = call.results[part];
    Require((cache.type == Type::kFloat || cache.type == Type::kBfloat16) && cache.rank == 3 &&
                cache.size > 0 && cache.data == call.inputs[4 + part].data,
            "a cache of [entries, kv_heads, head_dim] to write into");
    const Size numbers = cache.size / cache.shape[0];
    const Size bytes = numbers * (cache.type == Type::kFloat ? 4 : 2);
    Require(rows.type == cache.type && rows.size == mask.size * numbers, "rows that fit the cache");
    for (Size i = 0; i < live.count(); ++i) {
      const Size token = live.places[i], entry = entries.As<std::int32_t>()[token];
      if (entry < 0 || entry >= cache.shape[0]) continue;
      std::memcpy(cache.As<char>() + entry * bytes, rows.As<char>() + token * bytes, bytes);
    }
  }
}

}  // namespace sut
