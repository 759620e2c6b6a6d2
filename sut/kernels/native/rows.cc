// An interpreter that runs a traced function of rows on blocks of the live tokens.
//
// program.py writes the programs. A value is an array [rows of the block, numbers] of 32-bit
// numbers in the thread's scratch space, small enough to stay in the first-level cache. Each is
// followed by a spare line, so an operation may read and write whole vectors past its end.

#include "functions.h"
#include "products.h"
#include "threads.h"

namespace sut {
namespace {

constexpr Size kMostRuns = 64, kMostPartialSums = 1 << 22;
constexpr Size kUnroll = 4;  // Vectors in each turn of a loop. A constant fills as many lines.

// In the order of `Op` in program.py, which says what each one's operands and sizes are.
enum class Op : std::int32_t {
  kConstant, kIota, kWeight, kMatrix, kLoad, kStore, kSum, kSumOuter, kProduct,
  kRepeat, kReduceSum, kReduceMax, kReduceMin, kSlice, kPlace, kTopK,
  // The rest work on each number by itself.
  kCopy, kAdd, kSub, kMul, kDiv, kMulAdd, kMax, kMin, kEq, kNe, kLt, kLe, kSelect,
  kIntAdd, kIntSub, kIntMul, kIntEq, kIntLt, kUintLt, kAnd, kOr, kXor, kShiftLeft, kShiftRight,
  kXorShift, kFromInt, kToInt, kExp, kTanh, kLogistic, kErf,
  kSqrt, kLog, kLog1p, kExpm1, kSin, kCos, kCount,
};

struct Instruction {
  Op op;
  std::int32_t out, a, b, c;  // Places in the scratch space, unless the operation says otherwise.
  std::int32_t n, m, l;       // Sizes, within one row.
};

// What a store does with dead rows, if it does not take them from an input.
constexpr std::int32_t kZeros = -1, kAnything = -2;

struct Header {
  std::int32_t block;      // The most rows at once.
  std::int32_t per_token;  // Rows.
  std::int32_t constants;  // The first so many floats hold constants.
  std::int32_t floats;     // Of scratch space.
  std::int32_t setup;      // The first so many instructions do not depend on the rows.
};

template <class Combine>
void Reduce(float* out, const float* in, Size outer, Size count, Size inner, float neutral,
            Combine combine) {
  for (Size o = 0; o < outer; ++o, in += count * inner) {
    if (inner == 1) {
      Vector total = Splat(neutral);
      Size i = 0;
      for (; i + kLanes <= count; i += kLanes) total = combine(total, Load(in + i));
      if (i < count) total = Counting(i) < int(count) ? combine(total, Load(in + i)) : total;
      out[o] = Fold(total, combine)[0];
      continue;
    }
    for (Size i = 0; i < inner; i += kLanes) {
      Vector total = Load(in + i);
      for (Size c = 1; c < count; ++c) total = combine(total, Load(in + c * inner + i));
      Store(out + o * inner + i, total);
    }
  }
}

void Repeat(float* out, const float* in, Size outer, Size count, Size inner) {
  for (Size o = 0; o < outer; ++o, in += inner) {
    if (inner == 1) {
      const Ints same = Ints{} + Load<std::int32_t>(in);
      for (Size i = 0; i < count; i += kLanes) Store(out + o * count + i, same);
      continue;
    }
    for (Size c = 0; c < count; ++c, out += inner) {
      for (Size i = 0; i < inner; i += kLanes) Store(out + i, Load(in + i));
    }
  }
}

// Rotary positions take rows apart into single numbers, for which a vector is too much.
void CopyParts(Matrix target, Matrix source, Size count, Size width) {
  if (width == 1) {
#pragma GCC unroll 8
    for (Size o = 0; o < count; ++o) Store(target[o], Load<std::int32_t>(source[o]));
    return;
  }
  for (Size o = 0; o < count; ++o) Copy(target[o], source[o], width);
}

// The k largest and then their places. As in XLA, the earlier wins a tie, and NaN counts as large.
void TopK(float* out, const float* in, Size count, Size k) {
  auto rank = [](auto bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
  auto rank_at = [&](const float* x) { return rank(Load<std::int32_t>(x)); };
  if (count <= 2 * kLanes) {  // An entry's place is the number of those that beat it.
    for (Size first = 0; first < count; first += kLanes) {
      const Ints own = rank(Load<Ints>(in + first));
      Ints place = {};
      for (Size i = 0; i < count; ++i) {
        place -= Counting(first) > int(i) ? own <= rank_at(in + i) : own < rank_at(in + i);
      }
      for (Size i = first; i < std::min(count, first + kLanes); ++i) {
        const Size slot = place[i - first];  // The losers land on the spare number at the end.
        Store(out + (slot < k ? slot : 2 * k), Load<std::int32_t>(in + i));
        Store(out + (slot < k ? k + slot : 2 * k), std::int32_t(i));
      }
    }
    return;
  }
  for (Size i = 0; i < count; ++i) {
    if (i >= k && i % kLanes == 0 && i + kLanes <= count) {
      const Ints beats = rank(Load<Ints>(in + i)) > rank_at(out + k - 1);
      if (Total(beats ? Splat(1) : Vector{})[0] == 0) {
        i += kLanes - 1;
        continue;
      }
    }
    Size slot = std::min(i, k);
    for (; slot > 0 && rank_at(in + i) > rank_at(out + slot - 1); --slot) {
      if (slot == k) continue;
      std::memcpy(out + slot, out + slot - 1, sizeof(float));
      std::memcpy(out + k + slot, out + k + slot - 1, sizeof(float));
    }
    if (slot == k) continue;
    std::memcpy(out + slot, in + i, sizeof(float));
    Store(out + k + slot, std::int32_t(i));
  }
}

class Program {
 public:
  // The inputs are the mask and then arrays. The results are sums over rows, and then rows.
  explicit Program(const Call& call) : call_(call) {
    constexpr Size kHeader = sizeof(Header) / 4, kInstruction = sizeof(Instruction) / 4;
    Require(call.setting_count >= kHeader && (call.setting_count - kHeader) % kInstruction == 0,
            "a whole program");
    Require(!call.inputs.empty() && call.inputs[0].type == Type::kBool, "a mask");
    header = Load<Header>(call.settings);
    begin_ = reinterpret_cast<const Instruction*>(call.settings + kHeader);
    end_ = begin_ + (call.setting_count - kHeader) / kInstruction;
    Require(header.block > 0 && header.block <= kMostRows && header.per_token > 0 &&
                header.setup >= 0 && header.setup <= end_ - begin_,
            "a program with a valid header");
    for (const Instruction* i = begin_; i < end_; ++i) {
      Require(IsValid(*i, i < begin_ + header.setup), "a program that stays within its arrays");
      if (i->op == Op::kSum || i->op == Op::kSumOuter) {
        sum_starts.push_back(sum_starts.back() + RoundUp(call.results[i->out].size, kLine));
      }
      if ((i->op == Op::kLoad || i->op == Op::kStore) && kLine <= i->n && i->n <= kLongestStream) {
        const Array& array = i->op == Op::kLoad ? call.inputs[i->a] : call.results[i->out];
        streams_.push_back({array.As(), i->n});
      }
      if (i >= begin_ + header.setup) numbers_per_row += Size(i->n) * std::max(i->m, 1);
    }
  }

  void SetUp(float* scratch) const {
    for (const Instruction* i = begin_; i < begin_ + header.setup; ++i) {
      Execute(*i, scratch, nullptr, header.block, nullptr);
    }
  }

  // For these live tokens, adding to `sums`.
  void Run(float* scratch, const std::int32_t* tokens, Size count, float* sums) const {
    Size token = 0, part = 0, both[2][kMostRows], *rows = both[0], *next = both[1];
    auto take_block = [&](Size* block) {
      Size used = 0;
      for (; used < header.block && token < count; ++used) {
        block[used] = Size(tokens[token]) * header.per_token + part;
        if (++part == header.per_token) part = 0, ++token;
      }
      return used;
    };
    const Size pace = Ceil(header.block, std::max<Size>(1, end_ - begin_ - header.setup));
    for (Size used = take_block(rows), coming; used; used = coming, std::swap(rows, next)) {
      coming = take_block(next);
      Size asked = 0;
      for (const Instruction* i = begin_ + header.setup; i < end_; ++i) {
        Execute(*i, scratch, rows, used, sums);
        // The next block's rows come from memory while this one is worked on.
        for (const Size end = std::min(coming, asked + pace); asked < end; ++asked) {
          for (const auto& [array, width] : streams_) Prefetch(array + next[asked] * width, width);
        }
      }
    }
  }

  void FillDeadRows(Size first, Size last) const {
    const bool* live = call_.inputs[0].As<bool>();
    for (const Instruction* i = begin_; i < end_; ++i) {
      if (i->op != Op::kStore || i->b == kAnything || call_.results[i->out].adds) continue;
      float* result = call_.results[i->out].As();
      const float* old = i->b == kZeros ? nullptr : call_.inputs[i->b].As();
      const Size n = Size(i->n) * header.per_token;
      for (Size t = first; t < last && old != result; ++t) {
        if (!live[t]) old ? Copy(result + t * n, old + t * n, n) : Clear(result + t * n, n);
      }
    }
  }

  Header header;
  Size numbers_per_row = 0;
  std::vector<Size> sum_starts{0};  // Within the part of all sums that one run of tokens gives.

 private:
  static constexpr Size kMostRows = 64;
  static constexpr Size kLongestStream = 1024;  // The processor sees longer rows coming by itself.

  bool IsValid(const Instruction& i, bool in_setup) const {
    const Size n = i.n, m = i.m, l = i.l, rows = call_.inputs[0].size * header.per_token;
    if (std::min({n, m, l}) < 0 || double(n) * std::max<Size>(m, 1) * std::max<Size>(l, 1) > 1e15) {
      return false;
    }
    auto fits = [&](Size at, Size floats) { return at >= 0 && at + floats + kLine <= header.floats; };
    auto value = [&](Size at, Size numbers) { return fits(at, header.block * numbers); };
    auto constant = [&](Size at) { return fits(at, (kUnroll - 1) * kLine); };
    auto operand = [&](Size at) { return at < header.constants ? constant(at) : value(at, n); };
    auto array = [](const std::vector<Array>& all, std::size_t at, Size size) {
      return at < all.size() && all[at].size == size &&
             (all[at].type == Type::kFloat || all[at].type == Type::kInt);
    };
    auto sum = [&](Size size) {
      return !in_setup && i.out + 1 == Size(sum_starts.size()) && array(call_.results, i.out, size);
    };
    switch (i.op) {
      case Op::kConstant: return constant(i.out);
      case Op::kIota: return value(i.out, n);
      case Op::kWeight: return value(i.out, n) && array(call_.inputs, i.a, n);
      case Op::kMatrix: return fits(i.out, n * RoundUp(m, kLine)) && array(call_.inputs, i.a, n * m);
      case Op::kLoad: return !in_setup && value(i.out, n) && array(call_.inputs, i.a, rows * n);
      case Op::kStore:
        return !in_setup && value(i.a, n) && array(call_.results, i.out, rows * n) &&
               (i.b == kZeros || i.b == kAnything || array(call_.inputs, i.b, rows * n));
      case Op::kSum: return sum(n) && value(i.a, n);
      case Op::kSumOuter: return n > 0 && sum(n * m) && value(i.a, n) && value(i.b, m);
      case Op::kProduct: return value(i.out, m) && value(i.a, n) && fits(i.b, n * RoundUp(m, kLine));
      case Op::kRepeat: return value(i.out, n * m * l) && value(i.a, n * l);
      case Op::kReduceSum:
      case Op::kReduceMax:
      case Op::kReduceMin: return m > 0 && value(i.out, n * l) && value(i.a, n * m * l);
      case Op::kSlice: return i.c >= 0 && i.c + m <= l && value(i.out, n * m) && value(i.a, n * l);
      case Op::kPlace:
        return i.c >= 0 && i.c + m <= l && value(i.out, n * l) && value(i.a, n * m) &&
               value(i.b, n * l);
      case Op::kTopK: return 0 < l && l <= m && value(i.out, n * 2 * l) && value(i.a, n * m);
      default:
        return i.op >= Op::kCopy && i.op < Op::kCount && value(i.out, n) && operand(i.a) &&
               operand(i.b) && operand(i.c);
    }
  }

  void Execute(const Instruction& i, float* s, const Size* rows, Size used, float* sums) const {
    if (i.op >= Op::kCopy) return ExecuteOnEach(i, s, used * i.n);
    const Size n = i.n, m = i.m, l = i.l, outer = used * n;
    switch (i.op) {
      case Op::kConstant:
        for (Size v = 0; v < kUnroll; ++v) Store(s + i.out + v * kLanes, Ints{} + i.a);
        return;
      case Op::kIota:
        for (Size at = 0; at < outer; ++at) Store(s + i.out + at, std::int32_t(at % n));
        return;
      case Op::kWeight:
        for (Size r = 0; r < used; ++r) Copy(s + i.out + r * n, call_.inputs[i.a].As(), n);
        return;
      case Op::kMatrix: {
        const Matrix matrix{s + i.out, RoundUp(m, kLine)};
        if (l) return CopyTransposed(matrix, call_.inputs[i.a].As(), n, m, n);
        for (Size d = 0; d < n; ++d) Copy(matrix[d], call_.inputs[i.a].As() + d * m, m);
        return;
      }
      case Op::kLoad:
      case Op::kStore: return Move(i, s, rows, used);
      case Op::kSum:
        for (Size c = 0; c < n; c += kLanes) {
          Vector total = LoadFirst(sums + sum_starts[i.out] + c, n - c);
          for (Size r = 0; r < used; ++r) total += Load(s + i.a + r * n + c);
          StoreFirst(sums + sum_starts[i.out] + c, total, n - c);
        }
        return;
      case Op::kSumOuter:
        return Multiply({sums + sum_starts[i.out], m}, {s + i.a, 1, n}, {s + i.b, m}, n, used, m, true);
      case Op::kProduct:
        return Multiply({s + i.out, m}, {s + i.a, n}, {s + i.b, RoundUp(m, kLine)}, used, n, m);
      case Op::kRepeat: return Repeat(s + i.out, s + i.a, outer, m, l);
      case Op::kReduceSum:
        return Reduce(s + i.out, s + i.a, outer, m, l, 0, [](auto a, auto b) { return a + b; });
      case Op::kReduceMax:
        return Reduce(s + i.out, s + i.a, outer, m, l, -INFINITY,
                      [](auto a, auto b) { return Max(a, b); });
      case Op::kReduceMin:
        return Reduce(s + i.out, s + i.a, outer, m, l, INFINITY,
                      [](auto a, auto b) { return Min(a, b); });
      case Op::kSlice: return CopyParts({s + i.out, m}, {s + i.a + i.c, l}, outer, m);
      case Op::kPlace:
        Copy(s + i.out, s + i.b, outer * l);
        return CopyParts({s + i.out + i.c, l}, {s + i.a, m}, outer, m);
      case Op::kTopK:
        for (Size o = 0; o < outer; ++o) TopK(s + i.out + o * 2 * l, s + i.a + o * m, m, l);
        return;
      default: return;
    }
  }

  // Between a value and its array, one stretch of neighbouring rows at a time.
  void Move(const Instruction& i, float* s, const Size* rows, Size used) const {
    const bool loads = i.op == Op::kLoad;
    const Array& array = loads ? call_.inputs[i.a] : call_.results[i.out];
    float *value = s + (loads ? i.out : i.a), *all = array.As();
    for (Size first = 0, end; first < used; first = end) {
      for (end = first + 1; end < used && rows[end] == rows[end - 1] + 1;) ++end;
      float *near = value + first * i.n, *far = all + rows[first] * i.n;
      CopyOrAdd(loads ? near : far, loads ? far : near, (end - first) * i.n, array.adds);
    }
  }

  void ExecuteOnEach(const Instruction& i, float* s, Size count) const {
    auto step = [&](Size at) { return at < header.constants ? 0 : kLanes; };
    // `type` says how `function` takes the operands' bits.
    auto each = [&](auto type, auto function) __attribute__((always_inline)) {
      using V = decltype(type);
      const float *a = s + i.a, *b = s + i.b, *c = s + i.c;
      const Size a_step = step(i.a), b_step = step(i.b), c_step = step(i.c);
      float *out = s + i.out, *end = out + count;
      for (; end - out >= kUnroll * kLanes; out += kUnroll * kLanes) {
#pragma GCC unroll 4
        for (Size at = 0; at < kUnroll * kLanes; at += kLanes) {
          Store(out + at, function(Load<V>(a + at), Load<V>(b + at), Load<V>(c + at)));
        }
        a += kUnroll * a_step, b += kUnroll * b_step, c += kUnroll * c_step;
      }
      for (; out < end; out += kLanes) {
        Store(out, function(Load<V>(a), Load<V>(b), Load<V>(c)));
        a += a_step, b += b_step, c += c_step;
      }
    };
    auto by_library = [&](float (*function)(float)) {
      const float* a = s + i.a;
      for (Size at = 0; at < count; ++at) s[i.out + at] = function(a[step(i.a) ? at : 0]);
    };
#define SUT_EACH(V, result) \
  return each(V{}, [](V a, [[maybe_unused]] V b, [[maybe_unused]] V c) { return result; })
    switch (i.op) {  // A truth value is 0 or 1.
      case Op::kCopy: SUT_EACH(Bits, a);
      case Op::kAdd: SUT_EACH(Vector, a + b);
      case Op::kSub: SUT_EACH(Vector, a - b);
      case Op::kMul: SUT_EACH(Vector, a * b);
      case Op::kDiv: SUT_EACH(Vector, a / b);
      case Op::kMulAdd: SUT_EACH(Vector, a * b + c);
      case Op::kMax: SUT_EACH(Vector, Max(a, b));
      case Op::kMin: SUT_EACH(Vector, Min(a, b));
      case Op::kEq: SUT_EACH(Vector, (a == b) & 1);
      case Op::kNe: SUT_EACH(Vector, (a != b) & 1);
      case Op::kLt: SUT_EACH(Vector, (a < b) & 1);
      case Op::kLe: SUT_EACH(Vector, (a <= b) & 1);
      case Op::kSelect: SUT_EACH(Bits, a != 0 ? c : b);
      case Op::kIntAdd: SUT_EACH(Bits, a + b);
      case Op::kIntSub: SUT_EACH(Bits, a - b);
      case Op::kIntMul: SUT_EACH(Bits, a * b);
      case Op::kIntEq: SUT_EACH(Bits, (a == b) & 1);
      case Op::kIntLt: SUT_EACH(Ints, (a < b) & 1);
      case Op::kUintLt: SUT_EACH(Bits, (a < b) & 1);
      case Op::kAnd: SUT_EACH(Bits, a & b);
      case Op::kOr: SUT_EACH(Bits, a | b);
      case Op::kXor: SUT_EACH(Bits, a ^ b);
      case Op::kShiftLeft: SUT_EACH(Bits, b < 32 ? a << (b & 31) : Bits{});
      case Op::kShiftRight: SUT_EACH(Bits, b < 32 ? a >> (b & 31) : Bits{});
      case Op::kXorShift: SUT_EACH(Bits, b < 32 ? c ^ a >> (b & 31) : c);
      case Op::kFromInt: SUT_EACH(Ints, __builtin_convertvector(a, Vector));
      case Op::kToInt: SUT_EACH(Vector, __builtin_convertvector(a, Ints));
      case Op::kExp: SUT_EACH(Vector, Exp(a));
      case Op::kTanh: SUT_EACH(Vector, Tanh(a));
      case Op::kLogistic: SUT_EACH(Vector, Logistic(a));
      case Op::kErf: SUT_EACH(Vector, Erf(a));
      case Op::kSin: SUT_EACH(Vector, Sine(a, 0));
      case Op::kCos: SUT_EACH(Vector, Sine(a, 0.5));
      // The model needs these of only a number or two in each row.
      case Op::kSqrt: return by_library(sqrtf);
      case Op::kLog: return by_library(logf);
      case Op::kLog1p: return by_library(log1pf);
      case Op::kExpm1: return by_library(expm1f);
      default: return;
    }
#undef SUT_EACH
  }

  const Call& call_;
  const Instruction *begin_, *end_;
  std::vector<std::pair<const float*, Size>> streams_;  // The arrays of rows, with their widths.
};

}  // namespace

void Rows(const Call& call) {
  const Program program(call);
  const LiveTokens live(call.inputs[0]);
  const Size rows = live.count() * program.header.per_token, stride = program.sum_starts.back();
  const Size most = std::min({kMostRuns, kMostPartialSums / (stride + 1), live.count()});
  // A power of two, so that each thread's share has the same tokens as in other kernels.
  Size runs = 1;
  while (2 * runs <= std::min(most, rows / (3 * program.header.block))) runs *= 2;
  const Buffer<float> parts(runs * stride);
  const Size threads = ThreadsFor(call.pool, 4 * rows * program.numbers_per_row);
  RunTasks(call.pool, threads, runs, [&](Size run, bool is_first) {
    float* scratch = Scratch(program.header.floats);
    Clear(parts.data() + run * stride, stride);
    if (is_first && rows) program.SetUp(scratch);
    const Size before = live.Before(run, runs), count = live.Before(run + 1, runs) - before;
    program.Run(scratch, live.places.data() + before, count, parts.data() + run * stride);
    program.FillDeadRows(live.Begin(run, runs), live.Begin(run + 1, runs));
  });
  for (Size run = 1; run < runs; ++run) Add(parts.data(), parts.data() + run * stride, stride);
  for (std::size_t i = 0; i + 1 < program.sum_starts.size(); ++i) {
    const Array& sum = call.results[i];
    CopyOrAdd(sum.As(), parts.data() + program.sum_starts[i], sum.size, sum.adds);
  }
}

}  // namespace sut
