// What the SSIM kernels share: their arguments, and what a column does at a pixel beside filtering.
// That is the mask, the L1 term, the gradients, and the pooling for the next level of MS-SSIM.
//
// A result is the mean of S or, with L1, that of ssim_weight (1 - S) + l1_weight |d|.
//
// Compile-time: X, Y, Mask, MapPixel (stored types), AXES, MAP, MASK, L1, PYRAMID, READS_WEIGHT,
// READS_RANGE, and what the headers list.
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
  double per_score;  // 1 / the number of scores behind a result, if there is no mask
  double per_pixel;  // the same for the pixels, with L1, and otherwise per_score
  int32 depth;
  int32 margin;  // the pixels at each edge that have no score: RADIUS under "valid", or 0
  Real scale_x, scale_y;
  Real two_c1, two_c2;
  Real by_score;  // the result's derivative by a mean of S: 1, or -ssim_weight
  Real l1_weight;
  Real tie;  // pixels count as equal if |d| <= tie |s|
  Taps taps;

  // Puts in the numbers that this block's call has in an array, if any.
  __device__ __forceinline__ void read(const Number* numbers) {
    if (READS_RANGE) scale_x = scale_y = given.scale(numbers, given.call_of_block());
    if (READS_WEIGHT) by_score = -given.weight(numbers, given.call_of_block());
    if (READS_WEIGHT) l1_weight = 1 - given.weight(numbers, given.call_of_block());
  }
};

// What sums and gradients are multiplied by, for one result.
struct Factors {
  double per_pixel;
  double loss;  // of the sum of (1 - S) / 2
  double l1;    // of the sum of |d|
  Real slopes;  // of S's gradient. Gradients are saved before they are multiplied by per_pixel.

  // With a mask, `norms` has each result's per_score and per_pixel, which are 0 if it is empty.
  __device__ __forceinline__ void set(const Terms& p, const Real* norms, int64 result) {
    const double per_score = MASK && !MAP ? norms[2 * result] : p.per_score;
    per_pixel = MASK && !MAP ? norms[2 * result + 1] : p.per_pixel;
    loss = -2 * p.by_score * per_score;
    l1 = p.l1_weight * per_pixel;
    slopes = per_pixel == 0 ? 0 : p.by_score * (per_score / per_pixel);
  }

  // A block's part of the result, from the sum over its threads.
  __device__ __forceinline__ double part(double sum, bool first) const {
    return per_pixel == 0 ? 0 : sum + (first && !L1);
  }
};

// How often the score at index i of an axis enters the gradient. The transpose of mirroring folds
// the padding back. That equals filtering the mirrored slopes with those at the edges doubled, and
// then halving the result at the edges.
__device__ __forceinline__ int weight_at(int i, int n, int margin) {
  if (!(REFLECT && GRADIENTS)) return within(i, n, margin);
  if (!within(i, n, -RADIUS)) return 0;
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
    return (MASK ? Real(mask[row]) : 1) * (READS_MAP ? Real(map[row]) : 1);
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
};

// Averages cells of two pixels a side. An odd axis has a zero before its start, so a cell ends an
// even number of pixels before the last. The thread whose column holds that end reads the cell,
// which is still in the cache.
struct Pool {
  Column<Real> out;
  bool active;
  bool has_left, has_above;  // of the column. Only one along the depth has another above it.

  static __device__ __forceinline__ bool ends_cell(int i, int n) { return (n - i) % 2; }

  template <typename T>
  __device__ __forceinline__ Real across(const T* end, const Strides& s) const {
    const auto pair = [&](const T* v) { return Real(*v) + (has_left ? Real(v[-s.column]) : 0); };
    return AXES == 3 && has_above ? pair(end) + pair(end - s.row) : pair(end);
  }

  template <typename T>
  __device__ __forceinline__ Real mean(const Column<const T>& column, const Strides& s,
                                       int i) const {
    return (across(&column[i], s) + (i > 0 ? across(&column[i - 1], s) : 0)) / (1 << AXES);
  }

  // The cells that end in those of ROWS rows that belong to the band.
  __device__ __forceinline__ void step(const Terms& p, const Inputs& in, int first,
                                       const Band& band) const {
    if (!active || !p.pooled_y) return;
#pragma unroll 2
    for (int k = 0; k < ROWS; k += 2) {
      const int i = first + k + !((in.height - first) & 1);
      if (!band.holds(i)) continue;
      Real* cell = &out[i / 2];
      const Real x = mean(in.x, p.x, i);
      const Real y = mean(in.y, p.y, i);
      cell[0] = x * p.scale_x;
      cell[p.pooled_y] = y * p.scale_y;
    }
  }
};

#endif
