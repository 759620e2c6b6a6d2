// Products in float32.

#include "products.h"

#include "memory.h"

namespace sut {
namespace {

constexpr Size kTermsPerTurn = 16;  // Between one request to the cache and the next.
constexpr Size kFewRows = 36;       // For so few, a block is not worth copying.

// Asks the cache for parts of scattered rows, one row at a time.
struct RowsAhead {
  const Row *next = nullptr, *end = nullptr;
  Size start = 0, inputs = 0, outputs = 0;

  void Next() {
    if (next == end) return;
    Prefetch(next->input + start, inputs);
    Prefetch(next++->output, outputs);
  }
};

// All that the tiles of a product share. Entry (d, c) of the right factor is in strip c / kStrip.
struct Product {
  const float* right;
  Size stride, strip_stride, depth, width;
  Size step;  // Between the terms of a row of the left factor.
  const float* bias;
  bool add;
  Lookahead ahead = {};
  RowsAhead rows_ahead = {};
};

// `coming` rows follow these, and are asked for meanwhile.
template <Size height, Size vectors>
void MultiplyTile(const Row* rows, Size count, Size coming, Product& product, Size column) {
  const float* left[height];
#pragma GCC unroll 6
  for (Size r = 0; r < height; ++r) left[r] = rows[std::min(r, count - 1)].input;
  const float* right = product.right + column / kStrip * product.strip_stride;
  const Size depth = product.depth, stride = product.stride, step = product.step;
  Vector totals[height][vectors] = {};
  for (Size first = 0, term = 0; first < depth; first += kTermsPerTurn) {
    product.ahead.Next();
    product.rows_ahead.Next();
    for (Size r = 0; r < coming; ++r) __builtin_prefetch(rows[count + r].input + term, 0, 2);
    const Size end = std::min(depth, first + kTermsPerTurn) * step;
    do {
#pragma GCC unroll 6
      for (Size r = 0; r < height; ++r) {
        const float factor = left[r][term];
#pragma GCC unroll 4
        for (Size v = 0; v < vectors; ++v) {
          totals[r][v] = MulAdd(factor, Load(right + v * kLanes), totals[r][v]);
        }
      }
      right += stride;
    } while ((term += step) < end);
  }
  const Size last = product.width - column - (vectors - 1) * kLanes;
  const bool add = product.add;
  Vector bias[vectors] = {};
#pragma GCC unroll 4
  for (Size v = 0; v < vectors; ++v) {
    const Size lanes = v + 1 < vectors ? kLanes : last;
    if (product.bias) bias[v] = LoadFirst(product.bias + column + v * kLanes, lanes);
  }
#pragma GCC unroll 6
  for (Size r = 0; r < height; ++r) {
    if (r == count) break;
    float* output = rows[r].output + column;
    const float scale = rows[r].scale;
#pragma GCC unroll 4
    for (Size v = 0; v < vectors; ++v) {
      const Size lanes = v + 1 < vectors ? kLanes : last;
      const Vector old = LoadFirst(output + v * kLanes, add ? lanes : 0);
      StoreFirst(output + v * kLanes, MulAdd(scale, totals[r][v] + bias[v], old), lanes);
    }
  }
}

template <Size vectors = kVectors>
void MultiplyStrip(const Row* rows, Size count, Size coming, Product& product, Size column) {
  if constexpr (vectors > 1) {
    if (product.width - column <= (vectors - 1) * kLanes) {
      return MultiplyStrip<vectors - 1>(rows, count, coming, product, column);
    }
  }
  if (count > 4) return MultiplyTile<kRows, vectors>(rows, count, coming, product, column);
  if (count > 2) return MultiplyTile<4, vectors>(rows, count, coming, product, column);
  MultiplyTile<2, vectors>(rows, count, coming, product, column);
}

void MultiplyMatrices(Matrix result, Matrix left, Size height, Product product, bool is_far) {
  for (Size first = 0; first < height; first += kRows) {
    const Size count = std::min(kRows, height - first);
    Row rows[kRows];
    for (Size r = 0; r < count; ++r) rows[r] = {left[first + r], result[first + r], 1};
    for (Size c = 0; c < product.width; c += kStrip) {
      for (Size r = 0; is_far && r < count; ++r) Prefetch(rows[r].output + c, kStrip);
      MultiplyStrip(rows, count, 0, product, c);
    }
  }
}

// The right factor, stored strip by strip so that a tile reads it in order.
struct Panel {
  float* at;
  Size strip_stride;

  // The extra row spreads the strips over the cache's sets.
  static constexpr Size kFloats = (kBlockDepth + 1) * kBlockWidth;
  Panel(float* scratch, Size depth) : at(scratch), strip_stride((depth + 1) * kStrip) {}

  void SetRow(Size d, const float* row, Size width, float scale) const {
    for (Size c = 0; c < width; c += kLanes) {
      float* target = at + c / kStrip * strip_stride + d * kStrip + c % kStrip;
      Store(target, scale * LoadFirst(row + c, width - c));
    }
  }

  void Set(const Block& block) const {
    for (Size d = 0; !block.transposed && d < block.depth; ++d) {
      SetRow(d, block.at + d * block.stride, block.width, 1);
    }
    for (Size c = 0; block.transposed && c < block.width; c += kStrip) {
      CopyTransposed({at + c / kStrip * strip_stride, kStrip}, block.at + c * block.stride,
                     block.stride, std::min(kStrip, block.width - c), block.depth);
    }
  }
};

void MultiplyRows(const Row* rows, Size count, const Block& block, const float* bias, bool add,
                  const Block& next) {
  const Size tiles = Ceil(count, kRows) * Ceil(block.width, kStrip);
  const Lookahead ahead(next, tiles * Ceil(block.depth, kTermsPerTurn));
  Product product{block.at, block.stride, kStrip, block.depth, block.width, 1, bias, add, ahead};
  if (block.transposed || block.width % kLanes || (count > kFewRows && block.stride > kStrip)) {
    const Panel panel(Scratch(Panel::kFloats), block.depth);
    panel.Set(block);
    product.right = panel.at, product.stride = kStrip, product.strip_stride = panel.strip_stride;
  }
  for (Size first = 0; first < count; first += kRows) {
    const Size used = std::min(kRows, count - first);
    const Size coming = std::min(kRows, count - first - used);
    for (Size c = 0; c < block.width; c += kStrip) {
      for (Size r = first; r < first + used; ++r) {
        Prefetch(rows[r].output + c, std::min(kStrip, block.width - c));
      }
      MultiplyStrip(rows + first, used, c ? 0 : coming, product, c);
    }
  }
}

void SumOuterProducts(const Row* rows, Size count, Size height, Size width, float* sums,
                      Size stride, bool add) {
  // The inputs are copied too, some columns at a time. An odd number of lines spreads their rows.
  constexpr Size kColumns = 6 * kLine, kStride = 7 * kLine;
  float* scratch = Scratch(Panel::kFloats + kBlockDepth * kStride);
  const Matrix inputs{scratch + Panel::kFloats, kStride};
  const Size chunks = Ceil(count, kBlockDepth);
  for (Size chunk = 0; chunk < chunks; ++chunk) {
    const Size first = count * chunk / chunks, depth = count * (chunk + 1) / chunks - first;
    const Row* own = rows + first;
    const Panel panel(scratch, depth);
    for (Size d = 0; d < depth; ++d) {
      if (!chunk && d + 4 < depth) Prefetch(own[d + 4].output, width);
      panel.SetRow(d, own[d].output, width, own[d].scale);
    }
    Product product{panel.at, kStrip, panel.strip_stride, depth, width, kStride, nullptr, add};
    product.add |= chunk > 0;
    for (Size start = 0; start < height; start += kColumns) {
      const Size columns = std::min(kColumns, height - start);
      for (Size d = 0; d < depth; ++d) {
        if (!chunk && !start && d + 8 < depth) Prefetch(own[d + 8].input + start, columns);
        Copy(inputs[d], own[d].input + start, columns);
      }
      const Size later = start + columns;
      const Row* next_end = rows + std::min(count, count * (chunk + 2) / chunks);
      product.rows_ahead =
          later < height ? RowsAhead{own, own + depth, later, std::min(kColumns, height - later), 0}
                         : RowsAhead{own + depth, next_end, 0, std::min(kColumns, height), width};
      MultiplyMatrices({sums + start * stride, stride}, inputs.Transposed(), columns, product, true);
    }
  }
}

}  // namespace

const Products kFloatProducts = {MultiplyRows, SumOuterProducts};

void Multiply(Matrix result, Matrix left, Matrix right, Size height, Size depth, Size width,
              bool add) {
  const Product product{right.at, right.stride, kStrip, depth, width, left.step, nullptr, add};
  MultiplyMatrices(result, left, height, product, false);
}

void CopyTransposed(Matrix target, const float* source, Size stride, Size height, Size width) {
  for (Size i = 0; i < height; i += kLanes) {
    for (Size j = 0; j < width; j += kLanes) {
      Vector square[kLanes];
#pragma GCC unroll 16
      for (Size r = 0; r < kLanes; ++r) {
        square[r] = i + r < height ? LoadFirst(source + (i + r) * stride + j, width - j) : Vector{};
      }
      Transpose(square);
#pragma GCC unroll 16
      for (Size r = 0; r < kLanes; ++r) {
        if (j + r < width) Store(target[j + r] + i, square[r]);
      }
    }
  }
}

}  // namespace sut
