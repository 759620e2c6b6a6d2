// Matrix products over rows that are picked at run time, and so need no padding and no copies.
#pragma once

#include "vectors.h"

namespace sut {

// A tile of kRows by kStrip sums fills the vector registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr Size kVectors = 4;
#else
constexpr Size kVectors = 2;
#endif
constexpr Size kRows = 6, kStrip = kLanes * kVectors;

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
};

// A block stays in the second-level cache while all rows pass it. Wider ones are read from memory
// in longer runs, and deeper ones write their sums less often.
constexpr Size kBlockDepth = kLanes == 16 ? 512 : 256, kBlockWidth = 256;

// Asks the cache for a block, `pace` lines at a time, while another is being multiplied.
struct Lookahead {
  const float* row = nullptr;
  Size stride = 0, width = 0, rows = 0, pace = 0, column = 0;

  Lookahead() = default;
  // Memory is slow, so the pace is the lowest that gets it all in this many turns.
  Lookahead(const Block& block, Size turns)
      : row(block.at),
        stride(block.stride),
        width(block.transposed ? block.depth : block.width),
        rows(block.transposed ? block.width : block.depth),
        pace(Ceil(rows * Ceil(width, kLine), turns)) {}

  void Next() {
    for (Size line = 0; line < pace && rows > 0; ++line) {
      __builtin_prefetch(row + column, 0, 2);
      if ((column += kLine) >= width) column = 0, row += stride, --rows;
    }
  }
};

// The two products of a linear layer, in one precision. Both use the thread's scratch space.
struct Products {
  // output = or += scale * (input @ block + bias), for each row. `next` may be empty.
  void (*multiply)(const Row* rows, Size count, const Block& block, const float* bias, bool add,
                   const Block& next);
  // sums[i][c] = or += the sum over rows of scale * input[i] * output[c].
  void (*sum_outer)(const Row* rows, Size count, Size height, Size width, float* sums, Size stride,
                    bool add);
};

extern const Products kFloatProducts;
const Products& Bfloat16Products();  // Those in float32, on a CPU that has no faster ones.

// A small matrix in the cache, whose entry (i, j) is at[i * stride + j * step].
struct Matrix {
  float* at;
  Size stride, step = 1;

  Matrix Transposed() const { return {at, step, stride}; }
  float* operator[](Size i) const { return at + i * stride; }
};

// result = or += left @ right. Only `left` may be transposed. Rows of `right` are read up to a
// whole number of vectors, though what lies past `width` has no effect.
void Multiply(Matrix result, Matrix left, Matrix right, Size height, Size depth, Size width,
              bool add = false);

// target[j][i] = source[i][j]. Rows of `target` are filled with zeros to a whole number of vectors.
void CopyTransposed(Matrix target, const float* source, Size stride, Size height, Size width);

}  // namespace sut
