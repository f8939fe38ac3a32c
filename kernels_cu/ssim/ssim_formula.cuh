// SSIM and its derivatives at one pixel, for images scaled to a range of 1.
//
// With s = x + y and d = x - y, four local means are enough: those of s, d, s^2 and d^2. Let
//
//   u = mean(d)^2 / (mean(s)^2 + mean(d)^2 + 2 C1),    v = var(d) / (var(s) + var(d) + 2 C2).
//
// Then S = (1 - 2u)(1 - 2v). The kernels work with the loss (1 - S) / 2 = u + v (1 - 2u), which is
// exactly 0 for equal images and never negative, so that S cannot exceed 1.
//
// Compile-time: Real, GRADIENTS (0; 1 for x; 2 for x and y), WEIGHS (whether a mask weights
// the scores).
#ifndef CUPYOPS_SSIM_FORMULA_CUH
#define CUPYOPS_SSIM_FORMULA_CUH

#include "common/mask.cuh"
#include "ssim/separable.cuh"

// A Cell of moments.
enum { SUM, DIFFERENCE, SUM_SQUARED, DIFFERENCE_SQUARED };

// A Cell of slopes: a quarter of the derivative of S by the mean of x, half of those by the means
// of s^2 and d^2, and a quarter of that by the mean of y. Without y's gradient, three are enough.
enum { BY_X, BY_SUM_SQUARED, BY_DIFFERENCE_SQUARED, BY_Y };
[[maybe_unused]] constexpr int SLOPES = GRADIENTS == 2 ? 4 : 3;

// The derivatives of the sum of S are this times what gradient() returns.
[[maybe_unused]] constexpr int SLOPE_UNIT = 4;

// s and d at a pixel, or what was subtracted from them before they were squared.
struct alignas(2 * sizeof(Real)) Pair {
  Real s, d;
};

__device__ __forceinline__ Cell moments_of(Pair pixel) {
  return {{pixel.s, pixel.d, pixel.s * pixel.s, pixel.d * pixel.d}};
}

__device__ __forceinline__ Real weighted(Real weight, Real value) {
  return WEIGHS ? masked(weight, value) : weight * value;
}

struct Score {
  Real loss;
  Cell slopes;
};

// `means` holds the local means of the moments, with 2 C2 already added to that of s^2.
__device__ __forceinline__ Score score_pixel(const Cell& means, Pair shift, Real two_c1,
                                             Real two_c2) {
  const Real s = means.v[SUM];
  const Real d = means.v[DIFFERENCE];
  const Real true_s = s + shift.s;
  const Real true_d = d + shift.d;

  // Rounding can take a variance below 0. fmax also drops a NaN, but u still carries that.
  const Real spread_s = fmax(fma(-s, s, means.v[SUM_SQUARED]), two_c2);
  const Real spread_d = fmax(fma(-d, d, means.v[DIFFERENCE_SQUARED]), Real(0));

  const Real level_s = fma(true_s, true_s, two_c1);
  const Real level_d = true_d * true_d;
  const Real level = level_s + level_d;
  const Real spread = spread_s + spread_d;
  if (!GRADIENTS) return {fma(level_s, spread_d, level_d * spread_s) * reciprocal(level * spread)};

  const Real per_level = reciprocal(level);
  const Real per_spread = reciprocal(spread);
  const Real u = level_d * per_level;
  const Real v = spread_d * per_spread;
  const Real luminance = fma(Real(-2), u, Real(1));
  const Real structure = fma(Real(-2), v, Real(1));

  // Half the derivatives of S by the four sums of squares in u and v.
  const Real level_factor = structure * per_level;
  const Real spread_factor = luminance * per_spread;
  const Real by_level_s = level_factor * u;
  const Real by_level_d = by_level_s - level_factor;
  const Real by_spread_s = spread_factor * v;
  const Real by_spread_d = by_spread_s - spread_factor;

  const Real by_s = fma(true_s, by_level_s, -s * by_spread_s);
  const Real by_x = fma(true_d, by_level_d, fma(-d, by_spread_d, by_s));
  const Real by_y = GRADIENTS == 2 ? fma(-true_d, by_level_d, fma(d, by_spread_d, by_s)) : 0;
  return {fma(v, luminance, u), {{by_x, by_spread_s, by_spread_d, by_y}}};
}

// The gradient for x (sign 1) or y (sign -1), from the filtered slopes and the pixel itself.
template <int SIGN>
__device__ __forceinline__ Real gradient(const Cell& slopes, Pair pixel) {
  // A pixel that only masked windows hold has no slopes, and may be NaN.
  if (WEIGHS && slopes.v[BY_SUM_SQUARED] == 0) pixel.s = 0;
  if (WEIGHS && slopes.v[BY_DIFFERENCE_SQUARED] == 0) pixel.d = 0;
  const Real by_s = fma(pixel.s, slopes.v[BY_SUM_SQUARED], slopes.v[SIGN > 0 ? BY_X : BY_Y]);
  return fma(SIGN * pixel.d, slopes.v[BY_DIFFERENCE_SQUARED], by_s);
}

#endif
