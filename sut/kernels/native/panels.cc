// With few rows, a product takes as long as reading its weights does. So they lie in the order of
// their use, and each chunk comes from memory while all rows pass the one before it.
//
// A sum takes its terms in one order, however many rows there are.

#include "panels.h"

#include "memory.h"

namespace sut {
namespace {

constexpr Size kChunk = 8192 / kStrip;  // Units, which fit in the first-level cache.
constexpr Size kUnitsPerTurn = 4;       // Between one request to the cache and the next.

// How each precision adds a unit of a row times a vector of units to a vector of sums.
struct Float {
  static constexpr Size kFloatsInAUnit = 1;

  static Vector Add(const float* left, Vector right, Vector sums) {
    return MulAdd(*left, right, sums);
  }
};

#if defined(__AVX512BF16__)
struct Bfloat16 {
  static constexpr Size kFloatsInAUnit = 1;

  static void CopyRow(float* target, const float* row, Size depth) {
    for (Size d = 0; d < depth; d += 2 * kLanes) {
      const Vector high = d + kLanes < depth ? LoadFirst(row + d + kLanes, depth - d - kLanes) : Vector{};
      Store(target + d / 2, _mm512_cvtne2ps_pbh(high, LoadFirst(row + d, depth - d)));
    }
  }
  static Vector Add(const float* left, Vector right, Vector sums) {
    const Ints pair = Ints{} + Load<std::int32_t>(left);
    return _mm512_dpbf16_ps(sums, __m512bh(pair), __m512bh(right));
  }
};
#else
struct Bfloat16 {
  static constexpr Size kFloatsInAUnit = 2;

  static void CopyRow(float* target, const float* row, Size depth) {
    Copy(target, row, depth);
    target[depth] = 0;
  }
  static Vector Add(const float* left, Vector right, Vector sums) {
    sums = MulAdd(left[0], Vector(Bits(right) << 16), sums);
    return MulAdd(left[1], Vector(Bits(right) & 0xffff0000), sums);
  }
};
#endif

struct Chunk {
  const float* right;
  Size first, units;
  const float *ahead, *ahead_end;  // What is left to ask for of the next chunk,
  Size pace;                       // and how many lines in each turn.
};

// Adds a chunk's terms to `sums`, which are [height][kStrip].
template <class Precision, Size height>
void AddTile(const float* const* rows, Chunk& chunk, float* sums) {
  const float* left[height];
  Vector totals[height][kVectors];
#pragma GCC unroll 6
  for (Size r = 0; r < height; ++r) {
    left[r] = rows[r] + chunk.first * Precision::kFloatsInAUnit;
#pragma GCC unroll 4
    for (Size v = 0; v < kVectors; ++v) {
      totals[r][v] = chunk.first ? Load(sums + r * kStrip + v * kLanes) : Vector{};
    }
  }
  const float *right = chunk.right, *ahead = chunk.ahead;
  const Size units = chunk.units, pace = chunk.pace * kLine;
  for (Size unit = 0; unit < units;) {
    for (const float* end = std::min(ahead + pace, chunk.ahead_end); ahead < end; ahead += kLine) {
      __builtin_prefetch(ahead, 0, 2);
    }
    const Size end = std::min(units, unit + kUnitsPerTurn);
    do {
#pragma GCC unroll 6
      for (Size r = 0; r < height; ++r) {
#pragma GCC unroll 4
        for (Size v = 0; v < kVectors; ++v) {
          totals[r][v] = Precision::Add(left[r] + unit * Precision::kFloatsInAUnit,
                                        Load(right + v * kLanes), totals[r][v]);
        }
      }
      right += kStrip;
    } while (++unit < end);
  }
  chunk.ahead = ahead;
#pragma GCC unroll 6
  for (Size r = 0; r < height; ++r) {
#pragma GCC unroll 4
    for (Size v = 0; v < kVectors; ++v) Store(sums + r * kStrip + v * kLanes, totals[r][v]);
  }
}

template <class Precision, Size height = kRows>
void AddRows(const float* const* rows, Size count, Chunk& chunk, float* sums) {
  if constexpr (height > 1) {
    if (count < height) return AddRows<Precision, height - 1>(rows, count, chunk, sums);
  }
  AddTile<Precision, height>(rows, chunk, sums);
}

void Finish(const Row& row, const float* sums, Size column, Size width, const float* bias, bool add) {
  for (Size c = column; c < std::min(width, column + kStrip); c += kLanes, sums += kLanes) {
    const Vector sum = bias ? Load(sums) + LoadFirst(bias + c, width - c) : Load(sums);
    const Vector old = LoadFirst(row.output + c, add ? width - c : 0);
    StoreFirst(row.output + c, MulAdd(row.scale, sum, old), width - c);
  }
}

template <class Precision>
void MultiplyIn(const Row* rows, const float* const* left, Size count, const Panels& panels,
                const float* bias, bool add, const float* next, float* sums) {
  const Size units = panels.Units(), chunks = Ceil(units, kChunk), tiles = Ceil(count, kRows);
  const float *right = panels.at, *end = right + RoundUp(panels.width, kStrip) * units;
  for (Size column = 0; column < panels.width; column += kStrip) {
    for (Size number = 0; number < chunks; ++number) {
      const Size first = units * number / chunks, size = units * (number + 1) / chunks - first;
      const float *after = right + size * kStrip, *ahead = after < end ? after : next;
      const Size lines = ahead ? size * kStrip / kLine : 0;
      const Size pace = Ceil(lines, tiles * Ceil(size, kUnitsPerTurn));
      Chunk chunk{right, first, size, ahead, ahead + lines * kLine, pace};
      for (Size tile = 0, r = 0; tile < tiles; ++tile) {
        const Size used = count / tiles + (tile < count % tiles);
        AddRows<Precision>(left + r, used, chunk, sums + r * kStrip);
        r += used;
      }
      right = after;
    }
    for (Size r = 0; r < count; ++r) {
      Finish(rows[r], sums + r * kStrip, column, panels.width, bias, add);
    }
  }
}

}  // namespace

void MultiplyPanels(const Row* rows, Size count, const Panels& panels, const float* bias, bool add,
                    const float* next) {
  const Size copied = panels.Units() * Bfloat16::kFloatsInAUnit;
  const Size stride = panels.bfloat16 ? RoundUp(copied, kLine) + kLine : 0;
  float *sums = Scratch(count * (kStrip + stride)), *copies = sums + count * kStrip;
  const Buffer<const float*> left(count);
  for (Size r = 0; r < count; ++r) {
    left[r] = panels.bfloat16 ? copies + r * stride : rows[r].input;
    if (panels.bfloat16) Bfloat16::CopyRow(copies + r * stride, rows[r].input, panels.depth);
  }
  const auto multiply = panels.bfloat16 ? MultiplyIn<Bfloat16> : MultiplyIn<Float>;
  multiply(rows, left.data(), count, panels, bias, add, next, sums);
}

extern "C" int sut_panel_width() { return kStrip; }

}  // namespace sut
