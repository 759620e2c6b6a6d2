// Products whose factors are rounded to bfloat16, on AMX or AVX-512 BF16. Sums stay in float32.
//
// Both take their terms two at a time. So a lane holds a pair of neighbouring terms, and the
// factors are rounded as they are copied into tiles of 16 vectors.

#include "products.h"
#include "memory.h"

#if defined(__AVX512BF16__) && defined(__AVX512BW__)

#if defined(__linux__) && (defined(__AMX_BF16__) || defined(__AMXBF16__))
#define SUT_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace sut {
namespace {

constexpr Size kTerms = 2 * kLanes;  // In a tile.
constexpr Size kSide = 2 * kLanes;   // Of a square of sums, which takes two tiles of each factor.
constexpr Size kMostTurns = kBlockDepth / kTerms;

using Tile = Vector[kLanes];
using Square = float[kSide][kSide];

// A left tile has a vector for each row, and a right tile has one for each pair of terms.
struct Tiles {
  Tile left[2][kMostTurns];
  Tile right[kBlockWidth / kLanes][kMostTurns + 1];  // The extra one spreads them over cache sets.
  Square sums;

  static Tiles& Own() { return *reinterpret_cast<Tiles*>(Scratch(sizeof(Tiles) / sizeof(float))); }
};

Vector Part(const float* row, Size first, Size size) {
  return first < size ? LoadFirst(row + first, size - first) : Vector{};
}

// Terms from `first` on of one row, with zeros past its end.
Vector PairsAlong(const float* row, Size first, Size size) {
  return Vector(_mm512_cvtne2ps_pbh(Part(row, first + kLanes, size), Part(row, first, size)));
}

Vector PairsAcross(Vector even, Vector odd) {
  const Ints order = Counting(0) | (Counting(kLanes) << 16);
  return Vector(_mm512_permutexvar_epi16(__m512i(order), __m512i(_mm512_cvtne2ps_pbh(odd, even))));
}

// `term(d, c)` is a vector of row d of the right factor.
template <class Term>
void PackRight(Tiles& tiles, Size depth, Size width, const Term& term) {
  for (Size d = 0; d < RoundUp(depth, kTerms); d += 2) {
    for (Size c = 0; c < RoundUp(width, kSide); c += kLanes) {
      tiles.right[c / kLanes][d / kTerms][d % kTerms / 2] =
          PairsAcross(d < depth ? term(d, c) : Vector{}, d + 1 < depth ? term(d + 1, c) : Vector{});
    }
  }
}

void PackRightTransposed(Tiles& tiles, const Block& block) {
  for (Size c = 0; c < RoundUp(block.width, kSide); c += kLanes) {
    for (Size d = 0; d < block.depth; d += kTerms) {
      Tile& tile = tiles.right[c / kLanes][d / kTerms];
      for (Size i = 0; i < kLanes; ++i) {
        const float* column = block.at + std::min(c + i, block.width - 1) * block.stride;
        tile[i] = PairsAlong(column, d, block.depth);
      }
      Transpose(tile);
    }
  }
}

void MultiplyByVectors(Tiles& tiles, Size column, Size turns, Lookahead& ahead) {
  constexpr Size kHeight = 8;
  for (Size first = 0; first < kSide; first += kHeight) {
    Vector totals[kHeight][2] = {};
    for (Size turn = 0; turn < turns; ++turn) {
      if (!first) ahead.Next();
      const Vector* left = tiles.left[first / kLanes][turn] + first % kLanes;
      for (Size pair = 0; pair < kLanes; ++pair) {
#pragma GCC unroll 16
        for (Size i = 0; i < 2 * kHeight; ++i) {
          const Vector right = tiles.right[column / kLanes + i % 2][turn][pair];
          const __m512 factor = _mm512_set1_ps(left[i / 2][pair]);
          Vector& total = totals[i / 2][i % 2];
          total = _mm512_dpbf16_ps(total, __m512bh(factor), __m512bh(right));
        }
      }
    }
    std::memcpy(tiles.sums[first], totals, sizeof totals);
  }
}

#if defined(SUT_AMX)

// While it lives, this thread has eight whole tile registers, if Linux lets the process use them.
struct Multiplier {
  static bool HasAmx() {
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    return granted;
  }

  Multiplier() {
    alignas(64) static constexpr struct {
      std::uint8_t palette[16];
      std::uint16_t bytes[16];
      std::uint8_t rows[16];
    } kShapes = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    if (HasAmx()) _tile_loadconfig(&kShapes);
  }
  ~Multiplier() {
    if (HasAmx()) _tile_release();
  }

  void operator()(Tiles& tiles, Size column, Size turns, Lookahead& ahead) const {
    if (!HasAmx()) return MultiplyByVectors(tiles, column, turns, ahead);
    asm volatile("" ::: "memory");  // GCC does not know that tile instructions touch memory.
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (Size turn = 0; turn < turns; ++turn) {
      _tile_loadd(4, tiles.left[0][turn], sizeof(Vector));
      _tile_stream_loadd(6, tiles.right[column / kLanes][turn], sizeof(Vector));
      _tile_dpbf16ps(0, 4, 6);
      _tile_stream_loadd(7, tiles.right[column / kLanes + 1][turn], sizeof(Vector));
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, tiles.left[1][turn], sizeof(Vector));
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
      ahead.Next();
    }
    _tile_stored(0, &tiles.sums[0][0], sizeof tiles.sums[0]);
    _tile_stored(1, &tiles.sums[0][kLanes], sizeof tiles.sums[0]);
    _tile_stored(2, &tiles.sums[kLanes][0], sizeof tiles.sums[0]);
    _tile_stored(3, &tiles.sums[kLanes][kLanes], sizeof tiles.sums[0]);
    asm volatile("" ::: "memory");
  }
};

#else

struct Multiplier {
  void operator()(Tiles& tiles, Size column, Size turns, Lookahead& ahead) const {
    MultiplyByVectors(tiles, column, turns, ahead);
  }
};

#endif

// The left tiles times all right ones, into the outputs of `count` rows.
void MultiplyPacked(const Multiplier& multiply, Tiles& tiles, const Row* rows, Size count,
                    Size depth, Size width, const float* bias, bool add, Lookahead& ahead) {
  for (Size column = 0; column < width; column += kSide) {
    for (Size r = 0; r < count; ++r) Prefetch(rows[r].output + column, kSide);
    multiply(tiles, column, Ceil(depth, kTerms), ahead);
    for (Size c = column; c < std::min(width, column + kSide); c += kLanes) {
      const Vector offset = bias ? Part(bias, c, width) : Vector{};
      for (Size r = 0; r < count; ++r) {
        const Vector old = LoadFirst(rows[r].output + c, add ? width - c : 0);
        const Vector sum = Load(&tiles.sums[r][c - column]) + offset;
        StoreFirst(rows[r].output + c, MulAdd(rows[r].scale, sum, old), width - c);
      }
    }
  }
}

void MultiplyRows(const Row* rows, Size count, const Block& block, const float* bias, bool add,
                  const Block& next) {
  Tiles& tiles = Tiles::Own();
  if (block.transposed) {
    PackRightTransposed(tiles, block);
  } else {
    PackRight(tiles, block.depth, block.width,
              [&](Size d, Size c) { return Part(block.at + d * block.stride, c, block.width); });
  }
  const Size squares = Ceil(count, kSide) * Ceil(block.width, kSide);
  Lookahead ahead(next, squares * Ceil(block.depth, kTerms));
  const Multiplier multiply;
  for (Size first = 0; first < count; first += kSide) {
    const Size used = std::min(kSide, count - first);
    for (Size r = 0; r < used; ++r) {
      const float* later = rows[std::min(first + r + 4, count - 1)].input;
      for (Size d = 0; d < block.depth; d += kTerms) {
        Prefetch(later + d, kTerms);
        tiles.left[r / kLanes][d / kTerms][r % kLanes] =
            PairsAlong(rows[first + r].input, d, block.depth);
      }
    }
    MultiplyPacked(multiply, tiles, rows + first, used, block.depth, block.width, bias, add, ahead);
  }
}

void SumOuterProducts(const Row* rows, Size count, Size height, Size width, float* sums,
                      Size stride, bool add) {
  Tiles& tiles = Tiles::Own();
  const Multiplier multiply;
  Lookahead nothing;
  const Size chunks = Ceil(count, kBlockDepth);
  for (Size chunk = 0; chunk < chunks; ++chunk) {
    const Size first = count * chunk / chunks, depth = count * (chunk + 1) / chunks - first;
    const Row* own = rows + first;
    PackRight(tiles, depth, width, [&](Size d, Size c) {
      Prefetch(own[std::min(d + 4, depth - 1)].output + c, kLanes);
      return own[d].scale * Part(own[d].output, c, width);
    });
    for (Size top = 0; top < height; top += kSide) {
      auto input = [&](Size d, Size i) {
        if (d >= depth) return Vector{};
        Prefetch(own[d].input + i + kSide, kLanes);
        return Part(own[d].input, i, height);
      };
      for (Size d = 0; d < depth; d += kTerms) {
        for (Size half = 0, i = top; half < 2; ++half, i += kLanes) {
          Tile& tile = tiles.left[half][d / kTerms];
          for (Size pair = 0; pair < kLanes; ++pair) {
            tile[pair] = PairsAcross(input(d + 2 * pair, i), input(d + 2 * pair + 1, i));
          }
          Transpose(tile);
        }
      }
      Row outputs[kSide];
      const Size used = std::min(kSide, height - top);
      for (Size r = 0; r < used; ++r) outputs[r] = {nullptr, sums + (top + r) * stride, 1};
      MultiplyPacked(multiply, tiles, outputs, used, depth, width, nullptr, add || chunk, nothing);
    }
  }
}

}  // namespace

const Products& Bfloat16Products() {
  static constexpr Products kProducts = {MultiplyRows, SumOuterProducts};
  return kProducts;
}

}  // namespace sut

#else

const sut::Products& sut::Bfloat16Products() { return kFloatProducts; }

#endif
