// Each image's PSNR, from the partial sums of its squared differences and of its mask. For
// gradients, it also gives the result's derivative by half the first sum.
//
// A block owns an image. Bound by the launch.
//
// Compile-time: Real, MASK.
#include "common/reduce.cuh"

constexpr double DECIBELS_PER_LOG = 4.342944819032518;  // 10 / ln 10

struct Psnr {
  int64 count;    // of an image's partial sums
  double pixels;  // of an image, which stand for the sum of a mask
  double share;   // of an image in its result
};

extern "C" __global__ void psnr(const Psnr p, const double* __restrict__ partials,
                                double* __restrict__ decibels, Real* __restrict__ slopes) {
  double sums[2] = {0, MASK ? 0 : p.pixels};
#pragma unroll
  for (int k = 0; k < 1 + MASK; ++k) {
    const double* mine = partials + (int64(k) * gridDim.x + blockIdx.x) * p.count;
    for (int64 i = threadIdx.x; i < p.count; i += blockDim.x) {
      sums[k] += mine[i];
    }
    sums[k] = block_sum(sums[k], shared_memory<double[2][WARP]>()[k]);
  }
  if (threadIdx.x > 0) return;
  const double squares = sums[0], weights = sums[1];
  decibels[blockIdx.x] = weights == 0 ? 0 : -DECIBELS_PER_LOG * log(squares / weights);
  if (slopes) slopes[blockIdx.x] = squares == 0 ? 0 : -2 * DECIBELS_PER_LOG * p.share / squares;
}
