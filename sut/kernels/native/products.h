// Matrix products over rows that are picked at run time, and so need no padding and no copies.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace sut {

using Size = std::int64_t;

// A tile of kRows by kStrip sums fills the vector registers.
#if defined(__AVX512F__)
constexpr Size kLanes = 16, kVectors = 4;
#elif defined(__AVX__)
constexpr Size kLanes = 8, kVectors = 2;
#elif defined(__aarch64__)
constexpr Size kLanes = 4, kVectors = 4;
#else
constexpr Size kLanes = 4, kVectors = 2;
#endif
constexpr Size kRows = 6, kStrip = kLanes * kVectors;
// A panel of kDepth by kPanel numbers stays in the second-level cache while all rows pass it.
// Wider panels are read from memory in longer runs, and deeper ones write their sums less often.
constexpr Size kDepth = 256, kPanel = 256, kLine = 16, kUnroll = 8;

inline Size Ceil(Size a, Size b) { return (a + b - 1) / b; }

using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Tile = float[kRows][kStrip];

// A thread's working space. The panel is stored strip by strip, so that a tile reads it in order.
struct alignas(64) Scratch {
  float panel[kPanel / kStrip][kDepth + 1][kStrip];  // The extra row spreads them over cache sets.
  float rows[kDepth][7 * kLine];                     // So does an odd number of lines.
};

// Asks the cache for some rows of memory, `pace` lines at a time, while tiles are being multiplied.
struct Lookahead {
  const float* row = nullptr;
  Size stride = 0, width = 0, rows = 0, pace = 1, column = 0;

  void Next() {
    for (Size line = 0; line < pace && rows > 0; ++line) {
      __builtin_prefetch(row + column, 0, 2);
      if ((column += kLine) >= width) column = 0, row += stride, --rows;
    }
  }
};

// sums[r][c] = the sum over d of left[r][d * step] * strip[d][c].
template <Size step>
inline void MultiplyTile(const float* const (&left)[kRows], const float* strip, Size depth,
                         Lookahead& ahead, Tile& sums) {
  Vector totals[kRows][kVectors] = {};
  auto add_term = [&](Size d) __attribute__((always_inline)) {
    const Vector* right = reinterpret_cast<const Vector*>(strip + d * kStrip);
#pragma GCC unroll 6
    for (Size r = 0; r < kRows; ++r) {
      const float factor = left[r][d * step];
#pragma GCC unroll 4
      for (Size v = 0; v < kVectors; ++v) totals[r][v] += factor * right[v];
    }
  };
  Size d = 0;
  for (; d + kUnroll <= depth; d += kUnroll) {
    ahead.Next();
#pragma GCC unroll 8
    for (Size i = 0; i < kUnroll; ++i) add_term(d + i);
  }
  for (; d < depth; ++d) add_term(d);
#pragma GCC unroll 6
  for (Size r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (Size v = 0; v < kVectors; ++v) reinterpret_cast<Vector*>(sums[r])[v] = totals[r][v];
  }
}

// target = scale * source, or target += that.
inline void Store(float* __restrict target, const float* __restrict source, Size count, float scale,
                  bool add) {
  Size c = 0;
  for (; c + kLanes <= count; c += kLanes) {
    Vector& out = *reinterpret_cast<Vector*>(target + c);
    const Vector value = scale * *reinterpret_cast<const Vector*>(source + c);
    out = add ? out + value : value;
  }
  for (; c < count; ++c) target[c] = add ? target[c] + scale * source[c] : scale * source[c];
}

// Row d of the panel becomes scale * row, and then zeros to the end of the last strip.
inline void PackRow(Scratch& scratch, Size d, const float* row, Size width, float scale) {
  for (Size c = 0; c < width; c += kStrip) {
    float* strip = scratch.panel[c / kStrip][d];
    const Size count = std::min(kStrip, width - c);
    Store(strip, row + c, count, scale, false);
    if (count < kStrip) std::fill(strip + count, strip + kStrip, 0.f);
  }
}

// Column c of the panel becomes row c of `matrix`.
inline void PackTransposed(Scratch& scratch, const float* matrix, Size stride, Size depth,
                           Size width) {
  for (Size c = 0; c < Ceil(width, kStrip) * kStrip; c += 4) {
    auto& strip = scratch.panel[c / kStrip];
    const float* rows[4];
    for (Size i = 0; i < 4; ++i) rows[i] = matrix + std::min(c + i, width - 1) * stride;
    for (Size d = 0; d < depth; ++d) {
      const float four[4] = {rows[0][d], rows[1][d], rows[2][d], rows[3][d]};
      std::memcpy(&strip[d][c % kStrip], four, sizeof four);
    }
  }
}

// One row of a product: where it is read, where it goes, and what it is scaled by.
struct Row {
  const float* input;
  float* output;
  float scale;
};

// A part of one expert's matrix, whose entry (d, c) is at[d * stride + c], or the transpose.
struct Block {
  const float* at;
  Size stride, depth, width;
  bool transposed;

  Lookahead Memory() const {
    return transposed ? Lookahead{at, stride, depth, width} : Lookahead{at, stride, width, depth};
  }
};

// output[column...] = or += scale * (input[term...] @ block + bias), for each row.
inline void MultiplyRows(Scratch& scratch, const Row* rows, Size count, const Block& block,
                         const float* bias, Size term, Size column, bool add, Lookahead next) {
  if (block.transposed) {
    PackTransposed(scratch, block.at, block.stride, block.depth, block.width);
  } else {
    for (Size d = 0; d < block.depth; ++d) {
      PackRow(scratch, d, block.at + d * block.stride, block.width, 1);
    }
  }
  // Memory is slow, so the next block is asked for at the lowest pace that gets all of it.
  const Size turns = Ceil(count, kRows) * Ceil(block.width, kStrip) * Ceil(block.depth, kUnroll);
  next.pace = Ceil(next.rows * Ceil(next.width, kLine), turns);
  for (Size first = 0; first < count; first += kRows) {
    const Size used = std::min(kRows, count - first);
    const float* left[kRows];
    for (Size r = 0; r < kRows; ++r) left[r] = rows[first + std::min(r, used - 1)].input + term;
    for (Size r = first + kRows; r < std::min(count, first + 2 * kRows); ++r) {
      for (Size d = 0; d < std::min(block.depth, 8 * kLine); d += kLine) {
        __builtin_prefetch(rows[r].input + term + d, 0, 2);
      }
    }
    for (Size c = 0; c < block.width; c += kStrip) {
      const Size width = std::min(kStrip, block.width - c);
      for (Size r = 0; r < used; ++r) {
        for (Size i = 0; i < width; i += kLine) {
          __builtin_prefetch(rows[first + r].output + column + c + i, 1, 2);
        }
      }
      alignas(64) Tile sums;
      MultiplyTile<1>(left, scratch.panel[c / kStrip][0], block.depth, next, sums);
      for (Size r = 0; r < used; ++r) {
        const Row& row = rows[first + r];
        if (bias) Store(sums[r], bias + c, width, 1, true);
        Store(row.output + column + c, sums[r], width, row.scale, add);
      }
    }
  }
}

// For columns `column` on: kernel[i][c] = the sum over rows of scale * input[i] * output[c], and
// bias[c] = that of scale * output[c].
inline void SumOuterProducts(Scratch& scratch, const Row* rows, Size count, Size inputs,
                             Size column, Size width, float* kernel, Size stride, float* bias) {
  constexpr Size kStep = sizeof scratch.rows[0] / sizeof(float);
  constexpr Size kInputs = kStep / kRows * kRows;
  std::fill(bias, bias + width, 0.f);
  for (Size i = 0; i < inputs && !count; ++i) std::fill_n(kernel + i * stride, width, 0.f);
  const Size chunks = Ceil(count, kDepth);
  for (Size chunk = 0; chunk < chunks; ++chunk) {
    const Size first = count * chunk / chunks, depth = count * (chunk + 1) / chunks - first;
    for (Size d = 0; d < depth; ++d) {
      const Row& row = rows[first + d];
      PackRow(scratch, d, row.output + column, width, row.scale);
      Store(bias, row.output + column, width, row.scale, true);
    }
    for (Size start = 0; start < inputs; start += kInputs) {
      const Size height = std::min(kInputs, inputs - start);
      for (Size d = 0; d < depth; ++d) {
        Store(scratch.rows[d], rows[first + d].input + start, height, 1, false);
      }
      for (Size i = 0; i < height; i += kRows) {
        const Size used = std::min(kRows, height - i);
        const float* left[kRows];
        for (Size r = 0; r < kRows; ++r) left[r] = scratch.rows[0] + i + std::min(r, used - 1);
        for (Size c = 0; c < width; c += kStrip) {
          float* target = kernel + (start + i) * stride + c;
          const Size columns = std::min(kStrip, width - c);
          Lookahead ahead{target, stride, columns, used, kVectors};
          alignas(64) Tile sums;
          MultiplyTile<kStep>(left, scratch.panel[c / kStrip][0], depth, ahead, sums);
          for (Size r = 0; r < used; ++r) Store(target + r * stride, sums[r], columns, 1, chunk > 0);
        }
      }
    }
  }
}

}  // namespace sut
