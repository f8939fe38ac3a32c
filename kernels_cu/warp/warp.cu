// Bilinear samples of an image at H (row, column, 1), or the transpose of that.
//
// A thread owns GROUP channels of one pixel of the result. The transpose is a gather too: the
// warped pixels that touch a pixel of the image lie between four lines, so in each row they are one
// run. Positions are in float64, since float32 would leave a weight three digits. They round as the
// definition's do, with no fused multiply-add and no reciprocal. Bound by that arithmetic.
//
// Compile-time: Real, Index (which holds a count of threads), GROUP, TRANSPOSED.
#include "common/pixel.cuh"

struct Warp {
  int64 threads;
  int64 channels;
  int rows, columns;  // of the image
  int warped_rows, warped_columns;
};

// The value a * row + b * column + c.
struct Line {
  double a, b, c;

  __device__ double at(double row, double column) const {
    return __dmul_rn(a, row) + __dmul_rn(b, column) + c;
  }

  // This line less `factor` times another, all times `sign`.
  __device__ Line less(double factor, const Line& other, double sign) const {
    return {sign * (a - factor * other.a), sign * (b - factor * other.b),
            sign * (c - factor * other.c)};
  }
};

struct Position {
  double row, column, depth;
};

struct Homography {
  Line row, column, depth;

  __device__ Position of(double i, double j) const {
    const double w = depth.at(i, j);
    return {row.at(i, j) / w, column.at(i, j) / w, w};
  }
};

struct Sums {
  Real values[GROUP] = {};

  // Adds the tap from `pixel`, if the position touches the image at (row, column).
  __device__ void add(const Position& at, int row, int column, const Real* pixel) {
    const double down = 1 - fabs(at.row - row), across = 1 - fabs(at.column - column);
    if (!(down > 0 && across > 0)) return;
#pragma unroll
    for (int c = 0; c < GROUP; ++c)
      values[c] += Real(down * across) * pixel[c];
  }
};

__device__ Sums sample(const Warp& p, const Homography& h, const Real* image, int i, int j) {
  Sums sums;
  const Position at = h.of(i, j);
  if (!(at.row > -1 && at.row < p.rows && at.column > -1 && at.column < p.columns)) return sums;
  const int top = floor(at.row), left = floor(at.column);
#pragma unroll
  for (int tap = 0; tap < 4; ++tap) {
    const int row = top + tap / 2, column = left + tap % 2;
    if (row >= 0 && row < p.rows && column >= 0 && column < p.columns) {
      sums.add(at, row, column, image + (int64(row) * p.columns + column) * p.channels);
    }
  }
  return sums;
}

// Adds the taps of the warped pixels in some rows whose depth has this sign.
__device__ void spread_side(const Warp& p, const Homography& h, const Real* warped, int row,
                            int column, double sign, int first, int last, Sums& sums) {
  // Each is positive at a pixel that touches (row, column).
  const Line lines[4] = {h.row.less(row - 1, h.depth, sign), h.row.less(row + 1, h.depth, -sign),
                         h.column.less(column - 1, h.depth, sign),
                         h.column.less(column + 1, h.depth, -sign)};
  double slopes[4];
#pragma unroll
  for (int k = 0; k < 4; ++k)
    slopes[k] = lines[k].b == 0 ? 0 : -1 / lines[k].b;
  for (int i = first; i <= last; ++i) {
    double left = 0, right = p.warped_columns - 1;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const double start = lines[k].at(i, 0), crossing = start * slopes[k];
      if (lines[k].b > 0) left = fmax(left, crossing);
      if (lines[k].b < 0) right = fmin(right, crossing);
      if (lines[k].b == 0 && start < 0) right = -1;
    }
    if (left > right) continue;
    for (int j = ceil(left), stop = right; j <= stop; ++j) {
      const Position at = h.of(i, j);
      if (at.depth * sign > 0) {
        sums.add(at, row, column, warped + (int64(i) * p.warped_columns + j) * p.channels);
      }
    }
  }
}

// The corners of the pixel's square bound the rows to search, unless it meets the inverse's
// horizon. A singular H has an inverse of zeros, and so all rows are searched.
__device__ Sums spread(const Warp& p, const Homography& h, const Homography& inverse,
                       const Real* warped, int row, int column) {
  constexpr double MARGIN = 1e-3;  // for the rounding of the inverse
  double top = p.warped_rows, bottom = -1;
  int side = 0;
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const Position at = inverse.of(row - 1 + corner / 2 * 2, column - 1 + corner % 2 * 2);
    side += (at.depth > 0) - (at.depth < 0);
    top = fmin(top, at.row - MARGIN);
    bottom = fmax(bottom, at.row + MARGIN);
  }
  const bool is_bounded = side == 4 || side == -4;
  const int first = is_bounded ? ceil(fmax(top, 0.0)) : 0;
  const int last = is_bounded ? floor(fmin(bottom, p.warped_rows - 1.0)) : p.warped_rows - 1;
  Sums sums;
#pragma unroll 1
  for (int sign = -1; sign <= 1; sign += 2) {
    if (side != -4 * sign) spread_side(p, h, warped, row, column, sign, first, last, sums);
  }
  return sums;
}

// `maps` holds H and its inverse.
extern "C" __global__ void warp(const Warp p, const Real* __restrict__ in,
                                const Homography* __restrict__ maps, Real* __restrict__ out) {
  const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (thread >= p.threads) return;
  const int64 image_pixels = int64(p.rows) * p.columns;
  const int64 warped_pixels = int64(p.warped_rows) * p.warped_columns;
  const Index pixels = TRANSPOSED ? image_pixels : warped_pixels;
  const int columns = TRANSPOSED ? p.columns : p.warped_columns;
  const Index groups = GROUP > 1 ? 1 : p.channels, place = Index(thread) / groups;
  const Index item = place / pixels, pixel = place % pixels;
  in += item * (TRANSPOSED ? warped_pixels : image_pixels) * p.channels + Index(thread) % groups;
  const int row = pixel / columns, column = pixel % columns;
  const Homography h = maps[0];
  const Sums sums =
      TRANSPOSED ? spread(p, h, maps[1], in, row, column) : sample(p, h, in, row, column);
#pragma unroll
  for (int c = 0; c < GROUP; ++c)
    out[thread * GROUP + c] = sums.values[c];
}
