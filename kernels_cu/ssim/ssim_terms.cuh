// What the SSIM kernels share: their arguments, and what a column does at a pixel beside filtering.
// That is the mask, the L1 term, the gradients, and the pooling for the next level of MS-SSIM.
//
// A result is the mean of S or, with L1, that of ssim_weight (1 - S) + l1_weight |d|.
//
// Compile-time: X, Y, Mask, MapPixel (stored types), VOLUME, RADIUS_Z, MAP, L1, TERMS (whether the
// two means are results too), PYRAMID, READS_WEIGHT, READS_RANGE, and what the headers list.
#ifndef CUPYOPS_SSIM_TERMS_CUH
#define CUPYOPS_SSIM_TERMS_CUH

#include "common/reduce.cuh"
#include "ssim/ssim_columns.cuh"
#include "ssim/ssim_numbers.cuh"

constexpr bool READS_MAP = MAP && GRADIENTS;

struct Terms {
  Numbers given;
  Strides x, y, mask, map, grad_x, grad_y;
  Strides pooled;
  Strides moments;  // of a volume, filtered along its depth. Its slopes have the same strides.
  int64 pooled_y;   // how far y's pooled image lies after x's, or 0 at the last level
  int64 slope_gap;  // from one slope to the next
  int64 first_partial;
  int64 partials_per_result;
  int64 term_gap;    // from the loss's partial sums to the L1 term's, and from those to SSIM's
  double per_score;  // 1 / the number of scores behind a result, if there is no mask
  double per_pixel;  // the same for the pixels, with L1, and otherwise per_score
  int32 depth;
  // The pixels at each edge that have no score: the radius under "valid", or 0.
  int32 margin_z, margin_y, margin_x;
  Real scale_x, scale_y;
  Real two_c1, two_c2;
  Real by_score;  // the result's derivative by a mean of S: 1, or -ssim_weight
  Real l1_weight;
  Real tie;  // pixels count as equal if |d| <= tie |s|
  Real low;  // the colour that is black to LUMA
  Taps<RADIUS_Z> taps_z;
  Taps<RADIUS_Y> taps_y;
  Taps<RADIUS_X> taps_x;

  // Puts in the numbers that this block's call has in an array, if any.
  __device__ __forceinline__ void read(const Number* numbers) {
    if (READS_RANGE) scale_x = scale_y = given.scale(numbers, given.call_of_block());
    if (READS_WEIGHT) by_score = -given.weight(numbers, given.call_of_block());
    if (READS_WEIGHT) l1_weight = 1 - given.weight(numbers, given.call_of_block());
  }

  // The columns of `length` pixels at a Place or a Line, with no offsets yet.
  template <typename Where>
  __device__ __forceinline__ Inputs inputs(const Where& where, const X* all_x, const Y* all_y,
                                           const Mask* whole_mask, int length) const {
    const auto pedestal = [&](Real scale) { return LUMA_OF_BLACK / scale - LUMA_RANGE * low; };
    return {{where.of(all_x, x), x.channel, pedestal(scale_x)},
            {where.of(all_y, y), y.channel, pedestal(scale_y)},
            where.of(whole_mask, mask),
            length,
            scale_x,
            scale_y};
  }
};

// What sums and gradients are multiplied by, for one result.
struct Factors {
  double per_score;
  double per_pixel;
  Real slopes;  // of S's gradient. Gradients are saved before they are multiplied by per_pixel.

  // With a mask, `norms` has each result's per_score and per_pixel, which are 0 if it is empty.
  __device__ __forceinline__ void set(const Terms& p, const Real* norms, int64 result) {
    per_score = WEIGHS && !MAP ? norms[2 * result] : p.per_score;
    per_pixel = (WEIGHS || (ZEROES && L1)) && !MAP ? norms[2 * result + 1] : p.per_pixel;
    slopes = per_pixel == 0 ? 0 : p.by_score * (per_score / per_pixel);
  }

  // Stores a block's part of a result and of its terms, from its sums of (1 - S) / 2 and of |d|.
  __device__ __forceinline__ void store_part(const Terms& p, double losses, double distances,
                                             bool is_first, double* part) const {
    const double shortfall = per_score == 0 ? 0 : 2 * per_score * losses;
    const double score = per_score == 0 ? 0 : is_first - shortfall;
    const double distance = per_pixel == 0 ? 0 : per_pixel * distances;
    part[0] = L1 ? p.l1_weight * distance - p.by_score * shortfall : score;
    if (TERMS) part[p.term_gap] = distance;
    if (TERMS) part[2 * p.term_gap] = score;
  }
};

// How often the score at index i of an axis enters the gradient. The transpose of mirroring folds
// the padding back. That equals filtering the mirrored slopes with those at the edges doubled, and
// then halving the result at the edges.
__device__ __forceinline__ int weight_at(int i, int n, int radius, int margin) {
  if (!(REFLECT && GRADIENTS)) return within(i, n, margin);
  if (!within(i, n, -radius)) return 0;
  return within(i, n, 1) || within(mirror(i, n), n, 1) ? 1 : 2;
}

__device__ __forceinline__ Real fold_at(int i, int n) {
  return REFLECT && !within(i, n, 1) ? 0.5 : 1;
}

// The weights of a column's pixels: the mask, times the map's upstream gradient.
struct Weights {
  Column<const Mask> mask;
  Column<MapPixel> map;

  __device__ __forceinline__ Real operator[](int row) const {
    return (WEIGHS ? Real(mask[row]) : 1) * (READS_MAP ? Real(map[row]) : 1);
  }
};

// The weighted sum of |d| over those of ROWS rows that belong to the band.
__device__ __forceinline__ Real sum_distances(const Inputs& in, const Weights& weights, int first,
                                              const Band& band, const Pair (&pixels)[ROWS]) {
  Real sum = 0;
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    const Real weight = weights[band.nearest(first + r)];
    const Real distance = weighted(weight, fabs(in.difference(pixels[r])));
    if (band.holds(first + r)) sum += distance;
  }
  return sum;
}

// The gradients at one pixel, from its filtered slopes and what those are multiplied by.
struct Gradients {
  Real x[ROWS], y[ROWS];

  __device__ __forceinline__ void set(int r, const Terms& p, const Inputs& in, const Cell& slopes,
                                      Real factor, Pair pixel, Real weight) {
    x[r] = gradient<1>(slopes, pixel) * factor;
    y[r] = gradient<-1>(slopes, pixel) * factor;
    if (L1) {
      const Real d = in.difference(pixel);
      const Real size = p.l1_weight / SLOPE_UNIT * weight;
      const Real slope = fabs(d) <= p.tie * fabs(pixel.s) ? 0 : d < 0 ? -size : size;
      x[r] += slope;
      y[r] -= slope;
    }
    x[r] *= MAP ? SLOPE_UNIT * p.scale_x : 1;
    y[r] *= MAP ? SLOPE_UNIT * p.scale_y : 1;
  }

  // With ZEROES, takes them back through the mask. That is read again, and only now, because it
  // would otherwise push the filters' sums out of their registers.
  __device__ __forceinline__ void unmask(const Column<const Mask>& mask, int first,
                                         const Band& band) {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const Mask weight = mask[band.nearest(first + r)];
      x[r] = masked(weight, x[r]);
      y[r] = masked(weight, y[r]);
    }
  }

  // MS-SSIM keeps the luma's gradients, and its backward pass turns their sum into the colours'.
  __device__ __forceinline__ void store_in(const Terms& p, const Column<X>& grad_x,
                                           const Column<Y>& grad_y, int first,
                                           const Band& band) const {
    if (PYRAMID) {
      store(grad_x, first, band, x);
      if (GRADIENTS == 2) store(grad_y, first, band, y);
    } else {
      store_colours(grad_x, p.grad_x.channel, first, band, x);
      if (GRADIENTS == 2) store_colours(grad_y, p.grad_y.channel, first, band, y);
    }
  }
};

// Averages cells of two pixels along each axis that has a window. An odd axis has a zero before its
// start, so a cell ends an even number of pixels before the last. The thread whose column holds
// that end reads the cell, which is still in the cache.
struct Pool {
  static constexpr bool HALVES_Z = RADIUS_Z > 0, HALVES_Y = RADIUS_Y > 0, HALVES_X = RADIUS_X > 0;
  static constexpr bool HALVES_COLUMN = VOLUME ? HALVES_Z : HALVES_Y;
  static constexpr int PIXELS = 1 << (HALVES_Z + HALVES_Y + HALVES_X);  // of a cell

  Column<Real> out;
  bool active;
  bool has_left, has_above;  // of the column. Only one along the depth has another above it.

  static __device__ __forceinline__ bool ends_cell(bool halves, int i, int n) {
    return !halves || (n - i) % 2;
  }

  template <typename T>
  __device__ __forceinline__ Real across(const Signal<T>& signal, const Strides& s, int i) const {
    const auto pair = [&](const T* v) {
      return Real(signal.at(v)) + (HALVES_X && has_left ? Real(signal.at(v - s.column)) : 0);
    };
    const T* end = &signal.column[i];
    return VOLUME && HALVES_Y && has_above ? pair(end) + pair(end - s.row) : pair(end);
  }

  template <typename T>
  __device__ __forceinline__ Real mean(const Signal<T>& signal, const Strides& s, int i) const {
    return (across(signal, s, i) + (HALVES_COLUMN && i > 0 ? across(signal, s, i - 1) : 0)) /
           PIXELS;
  }

  // The cells that end in those of ROWS rows that belong to the band.
  __device__ __forceinline__ void step(const Terms& p, const Inputs& in, int first,
                                       const Band& band) const {
    if (!active || !p.pooled_y) return;
#pragma unroll 2
    for (int k = 0; k < ROWS; k += 1 + HALVES_COLUMN) {
      const int i = first + k + (HALVES_COLUMN && !((in.height - first) & 1));
      if (!band.holds(i)) continue;
      Real* cell = &out[i >> HALVES_COLUMN];
      const Real x = mean(in.x, p.x, i);
      const Real y = mean(in.y, p.y, i);
      cell[0] = x * p.scale_x;
      cell[p.pooled_y] = y * p.scale_y;
    }
  }
};

#endif
