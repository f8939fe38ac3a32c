// The backward pass of MS-SSIM for one image. The forward pass saved each level's gradient at that
// level's size. A pixel gathers the one above it from each, times the plane's slope for the level.
//
// A block owns ROWS rows of a piece of a slice, with channels innermost if they are so in memory.
// Bound by memory bandwidth.
//
// Compile-time: Pixel (the stored type), Real, LEVELS, HALVES_Z, HALVES_Y and HALVES_X (whether a
// level has half of that axis), READS_RANGE, and what the headers list.
#include "ssim/column.cuh"
#include "ssim/ssim_numbers.cuh"

struct Level {
  Strides strides;
  int32 slice, row, column;  // an index plus these, halved once for each level, is the level's
  Real factor;
};

struct Backward {
  Numbers given;
  Level levels[LEVELS];
  Strides out;
  int64 upstream_stride;
  int64 channels;
  int64 lanes;  // the channels that lie side by side: all, or 1
  unsigned images_per_result;
  int32 depth;
  int32 height;
  int32 width;
  int32 pieces;  // of a row
};

extern "C" __global__ void ms_ssim_backward(const Backward p, const Real* __restrict__ upstream,
                                            const Real* __restrict__ slopes,
                                            const Pixel* __restrict__ finest,
                                            const Real* __restrict__ coarser,
                                            Pixel* __restrict__ out,
                                            const Number* __restrict__ numbers) {
  unsigned rest = blockIdx.x;
  const auto next = [&](unsigned n) {
    const int index = rest % n;
    rest /= n;
    return index;
  };
  const int64 cell = int64(next(p.pieces)) * blockDim.x + threadIdx.x;
  const int first = next((p.height + ROWS - 1) / ROWS) * ROWS;
  const int slice = next(p.depth);
  const int64 column = p.lanes == 1 ? cell : cell / p.lanes;
  const int64 channel = p.lanes == 1 ? next(p.channels) : cell % p.lanes;
  const int64 image = rest;
  if (column >= p.width) return;

  const Band band = {first, min(first + ROWS, p.height)};
  Real by_result = upstream[rest / p.images_per_result * p.upstream_stride];
  if (READS_RANGE) by_result *= p.given.scale(numbers, p.given.call_of_block());
  Real sums[ROWS] = {};
#pragma unroll
  for (int l = 0; l < LEVELS; ++l) {
    const Level& level = p.levels[l];
    const Real slope = slopes[(image * p.channels + channel) * LEVELS + l];
    const Real factor = slope * level.factor * by_result;
    const int64 top = level.strides.at(image, channel, (slice + level.slice) >> l * HALVES_Z, 0,
                                       (column + level.column) >> l * HALVES_X);
    const Column<const Pixel> first_level(finest + top, level.strides.row);
    const Column<const Real> later_level(coarser + top, level.strides.row);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const int row = (band.nearest(first + r) + level.row) >> l * HALVES_Y;
      sums[r] = fma(factor, l == 0 ? Real(first_level[row]) : later_level[row], sums[r]);
    }
  }
  const Column<Pixel> gradient(out + p.out.at(image, channel, slice, 0, column), p.out.row);
  store_colours(gradient, p.out.channel, first, band, sums);
}
