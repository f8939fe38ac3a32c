// The squared differences of two images under a mask, for PSNR. By MODE, it gives each image's
// partial sums of them and of the mask, or their map, or the gradients of the decibels.
//
// The walk's arrays are x, y, the mask and two outputs, and its groups are the images. With LUMA
// it goes over red, and the other colours lie at fixed distances. Bound by memory bandwidth.
//
// Compile-time: X, Y and Mask (the stored types), Real (the working type), MODE, MASK, READS_RANGE,
// and what the headers list.
#include "common/mask.cuh"
#include "common/walk.cuh"
#include "ssim/luma.cuh"
#include "ssim/ssim_numbers.cuh"

enum { SUMS, MAP, GRADIENTS };
enum { OF_X, OF_Y, OF_MASK, OF_OUT_X, OF_OUT_Y };

struct SquaredError {
  Walk walk;
  Numbers given;
  int64 channels[ARRAYS];  // from one colour to the next
  int64 images_per_result;
  int64 upstream_stride;
  Real factors[2];  // that take x and y to the same units
  Real scale;       // that takes those to a range of 1
  Real tie;         // pixels count as equal if |x - y| <= tie |x + y|
};

// x - y, before it is scaled to a range of 1, which keeps the digits of data far from zero.
__device__ __forceinline__ void load_differences(const SquaredError& p, const Share& share,
                                                 const X* x, const Y* y, Real (&out)[DEPTH]) {
  X from_x[COLOURS][DEPTH] = {};
  Y from_y[COLOURS][DEPTH] = {};
#pragma unroll
  for (int colour = 0; colour < COLOURS; ++colour) {
    load(p.walk, share, OF_X, x + colour * p.channels[OF_X], from_x[colour]);
    load(p.walk, share, OF_Y, y + colour * p.channels[OF_Y], from_y[colour]);
  }
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    out[i] = -0.0;
#pragma unroll
    for (int colour = 0; colour < COLOURS; ++colour) {
      const Real b = Real(from_y[colour][i]) * p.factors[1];
      const Real difference = fma(Real(from_x[colour][i]), p.factors[0], -b);
      const bool is_tie = fabs(difference) < 2 * p.tie * fabs(b);
      out[i] = fma(colour_weight(colour), is_tie ? 0 : difference, out[i]);
    }
  }
}

// Either gradient may be null. `slopes` has the derivative of a result by half each image's sum.
extern "C" __global__ void squared_error(const SquaredError p, const X* __restrict__ x,
                                         const Y* __restrict__ y, const Mask* __restrict__ mask,
                                         const Number* __restrict__ numbers, double* partials,
                                         Real* __restrict__ map, const Real* __restrict__ upstream,
                                         const Real* __restrict__ slopes, X* __restrict__ grad_x,
                                         Y* __restrict__ grad_y) {
  const Team team(p.walk);
  const int64 image = min(team.group, p.walk.groups - 1);
  const Real scale =
      READS_RANGE ? p.given.scale(numbers, image * p.given.calls / p.walk.groups) : p.scale;
  double squares = 0, weights = 0;
#pragma unroll 1
  for (int64 piece = team.first; piece < team.end; piece += p.walk.teams) {
    const Share share(p.walk, image, piece);
    Mask of_mask[DEPTH] = {};
    if (MASK) load(p.walk, share, OF_MASK, mask, of_mask);
    Real differences[DEPTH];
    load_differences(p, share, x, y, differences);
    const auto weighted = [&](int i, Real value) {
      return MASK ? masked(of_mask[i], value) : value;
    };
    const auto scaled = [&](int i) { return differences[i] * scale; };
    const auto square = [&](int i) { return weighted(i, scaled(i) * scaled(i)); };

    if constexpr (MODE == SUMS) {
      Real piece_squares = 0, piece_weights = 0;
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        piece_squares += square(i);
        piece_weights += Real(of_mask[i]);
      }
      squares += piece_squares;
      if (MASK) weights += piece_weights;
    } else if constexpr (MODE == MAP) {
      store(p.walk, share, OF_OUT_X, map, square);
    } else {
      const Real slope = upstream[image / p.images_per_result * p.upstream_stride] * slopes[image];
#pragma unroll
      for (int colour = 0; colour < COLOURS; ++colour) {
        const Real factor = colour_weight(colour) * scale;
        const auto by_difference = [&](int i) { return weighted(i, slope * scaled(i) * factor); };
        const auto by_x = [&](int i) { return p.factors[0] * by_difference(i); };
        const auto by_y = [&](int i) { return -p.factors[1] * by_difference(i); };
        if (grad_x) store(p.walk, share, OF_OUT_X, grad_x + colour * p.channels[OF_OUT_X], by_x);
        if (grad_y) store(p.walk, share, OF_OUT_Y, grad_y + colour * p.channels[OF_OUT_Y], by_y);
      }
    }
  }
  if constexpr (MODE == SUMS) {
    team.store_sum(p.walk, squares, partials);
    if (MASK) team.store_sum(p.walk, weights, partials + p.walk.groups * p.walk.teams);
  }
}
