// Elementary functions of vectors, to within a few roundings. Each passes a NaN on.
#pragma once

#include <cmath>

#include "vectors.h"

namespace sut {

inline Vector Abs(Vector x) { return Vector(Bits(x) & 0x7fffffff); }
inline Vector WithSignOf(Vector size, Vector x) { return Vector(Bits(size) | (Bits(x) & 1u << 31)); }
inline Vector Max(Vector a, Vector b) { return a != a ? a : a > b ? a : b; }
inline Vector Min(Vector a, Vector b) { return a != a ? a : a < b ? a : b; }

// Horner's rule, from the constant term up.
template <class... Rest>
inline Vector Polynomial(Vector x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Splat(first);
  } else {
    return first + x * Polynomial(x, rest...);
  }
}

// 2^n e^r, where n is whole and r is small. Results below 2e-38 are zero.
inline Vector Exp(Vector x) {
  constexpr float kRounder = 3 << 22;  // Adding it leaves a whole number in the lowest bits.
  const Vector shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts.
  const Vector twice = Polynomial(r, 2, 2, 1, 1 / 3.f, 1 / 12.f, 1 / 60.f, 1 / 360.f, 1 / 2520.f);
  const Vector y = twice * Vector((Bits(shifted) + 126) << 23);
  return x < -86.9f ? Vector{} : x > 88.73f ? Splat(INFINITY) : y;
}

inline Vector Logistic(Vector x) { return 1 / (1 + Exp(-x)); }

inline Vector Tanh(Vector x) {
  const Vector size = Abs(x);
  const Vector series = size * Polynomial(x * x, 1, -1 / 3.f, 2 / 15.f, -17 / 315.f, 62 / 2835.f);
  return WithSignOf(size < 0.25f ? series : 1 - 2 / (Exp(2 * size) + 1), x);
}

// sin(x + turn π). Whole multiples of π are taken off in float64, which is exact enough below 1e8.
inline Vector Sine(Vector x, double turn) {
  using Wide = double __attribute__((vector_size(8 * kLanes)));
  using WideBits = std::uint64_t __attribute__((vector_size(8 * kLanes)));
  constexpr double kRounder = 3ll << 51;
  const Wide turns = __builtin_convertvector(x, Wide) * M_1_PI + turn, shifted = turns + kRounder;
  const Vector r = __builtin_convertvector((turns - (shifted - kRounder)) * M_PI, Vector);
  const Vector series = r * Polynomial(r * r, 1, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f,
                                       -1 / 39916800.f, 1 / 6227020800.f);
  return Vector(Bits(series) ^ __builtin_convertvector(WideBits(shifted), Bits) << 31);
}

// 7.1.26 of Abramowitz and Stegun. Its error is absolute, and 1.5e-7 before rounding.
inline Vector Erf(Vector x) {
  const Vector t = 1 / (1 + 0.3275911f * Abs(x));
  const Vector series =
      Polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  return WithSignOf(Abs(1 - t * series * Exp(-x * x)), x);
}

}  // namespace sut
