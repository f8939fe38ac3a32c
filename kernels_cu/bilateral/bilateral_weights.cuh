// The bilateral filter's weights, w = 2^(spatial + range * |g_q - g_p|^2), and its pixels' guide.
//
// The guide is scaled by a power of two near 1 / sigma_range. That is exact, so differences are as
// accurate far from zero as near it, and their squares neither overflow nor vanish at any scale.
//
// Compile-time: those of window.cuh; Guide, SpatialSigma and RangeSigma (the stored types), AXES
// (the number of spatial axes), GUIDES (the guide's channels), GROUP (the channels of x in one walk
// of the window), GROUPED (whether x has more than that), SELF (whether x is the guide), MASK,
// UNROLL (the taps of a row that are unrolled), BLOCKS (that a multiprocessor should hold).
#ifndef CUPYOPS_BILATERAL_WEIGHTS_CUH
#define CUPYOPS_BILATERAL_WEIGHTS_CUH

#include "bilateral/window.cuh"

// A pixel opens with the guide. x follows, unless it is the guide.
constexpr int X_WORD = SELF ? 0 : GUIDES;

// The guide outside the image: so far from any data that its weight is 0, yet its square is finite.
constexpr Real OUTSIDE = sizeof(Real) == 4 ? 1e18 : 1e150;
constexpr Real LEAST_FACTOR = sizeof(Real) == 4 ? 1e-30 : 1e-290;

// A smaller sigma counts as this, which already leaves each pixel alone. cpu.py has the same.
constexpr Real LEAST_SIGMA = sizeof(Real) == 4 ? 1e-33 : 1e-150;

struct Filter {
  double numbers[4];
  int64 sigma_at[4];      // for z, y, x and the range: the index in its array, or else in `numbers`
  int64 call_strides[2];  // of the two sigmas' arrays, from one call of a stack to the next
  int64 channels;
  unsigned images_per_call;
  Grid grid;
};

struct Weights {
  Real sigmas[4];
  Real factors[4];  // of the squared distances, in the exponent
  Real scale;

  __device__ Weights(const Filter& p, unsigned image, const SpatialSigma* spatial,
                     const RangeSigma* range) {
    const unsigned call = image / p.images_per_call;
    const auto number = [&](int64 i) {
      return usable(i == 0   ? p.numbers[0]
                    : i == 1 ? p.numbers[1]
                    : i == 2 ? p.numbers[2]
                             : p.numbers[3]);
    };
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int64 i = p.sigma_at[axis];
      sigmas[axis] = axis < 3 - AXES ? 1
                     : spatial       ? usable(spatial[call * p.call_strides[0] + i])
                                     : number(i);
      factors[axis] = factor(sigmas[axis]);
    }
    sigmas[3] = range ? usable(range[call * p.call_strides[1]]) : number(p.sigma_at[3]);
    const float size = min(max(float(sigmas[3] < 0 ? -sigmas[3] : sigmas[3]), 1e-18f), 1e18f);
    scale = __uint_as_float(0x7f000000 - (__float_as_uint(size) & 0x7f800000));
    factors[3] = factor(sigmas[3] * scale);
  }

  // A sigma in the working type, in which it must not round to 0. One that is 0 stays so.
  template <typename T>
  __device__ static Real usable(T sigma) {
    const bool is_zero = sizeof(T) == 8 ? double(sigma) == 0 : Real(sigma) == 0;
    return fabs(Real(sigma)) < LEAST_SIGMA && !is_zero ? LEAST_SIGMA : Real(sigma);
  }

  // -log2(e) / (2 sigma^2), kept from 0 and infinity. A sigma of 0 or NaN makes every result NaN.
  __device__ static Real factor(Real sigma) {
    const Real inverse = reciprocal(sigma);
    const Real size = Real(0.7213475204444817) * inverse * inverse;
    if (size < LEAST_FACTOR) return -LEAST_FACTOR;
    return size > 1 / LEAST_FACTOR && sigma != 0 ? -1 / LEAST_FACTOR : -size;
  }

  __device__ Real of_row(Real dz, Real dy) const {
    return fma(factors[0], dz * dz, factors[1] * (dy * dy));
  }

  __device__ Real of_tap(Real row, int dx) const { return fma(factors[2], Real(dx * dx), row); }

  __device__ void load_guide(Pixel& pixel, const Image<const Guide>& guide, Point at,
                             bool inside) const {
#pragma unroll
    for (int c = 0; c < GUIDES; ++c) {
      const Real value = Real(guide(c, at)) * scale;
      pixel.words[c] = inside ? value : c == 0 ? OUTSIDE : 0;
    }
  }
};

// Whether a pixel is in a hole of the mask. To the others, it is then outside the image.
__device__ __forceinline__ bool is_hole(const Image<const bool>& mask, Point at) {
  return MASK && !mask(0, at);
}

// What two pixels' guides and their distance in space give.
struct Tap {
  Real differences[GUIDES];
  Real squared = -0.0;  // never infinite, so that it counts for nothing where the weight is 0
  Real weight;

  __device__ Tap(const Weights& weights, Real spatial, const Pixel& p, const Pixel& q) {
#pragma unroll
    for (int c = 0; c < GUIDES; ++c) {
      const Real d = differences[c] = q.words[c] - p.words[c];
      squared = capped_fma(d, d, squared);
    }
    weight = power_of_two(fma(weights.factors[3], squared, spatial));
  }
};

// The channels of x that one walk of the window filters.
struct Group {
  int64 first, end;

  __device__ explicit Group(const Filter& p) : first(0), end(GROUPED ? p.channels : GROUP) {}

  __device__ bool has(int c) const { return !GROUPED || first + c < end; }

  // 0 outside the image, and past the last channel.
  template <typename T>
  __device__ Real load(const Image<const T>& image, int c, Point at, bool inside) const {
    const Real value = Real(image(has(c) ? first + c : first, at));
    return inside && has(c) ? value : 0;
  }
};

#endif
