// Finishes MS-SSIM for each plane: the product of max(m, 0)^weight over its levels, where m is the
// sum of a level's partial sums. For gradients, it also gives the product's derivative by each m.
//
// A warp owns a plane. Bound by the launch.
//
// Compile-time: Real, LEVELS.
#include "common/reduce.cuh"

struct MsSsim {
  int64 starts[LEVELS];  // of each level's partial sums
  int64 counts[LEVELS];  // of those, for a plane
  double weights[LEVELS];
};

extern "C" __global__ void ms_ssim(const MsSsim p, const double* __restrict__ partials,
                                   double* __restrict__ products, Real* __restrict__ slopes) {
  const int64 plane = blockIdx.x;
  double means[LEVELS];
  double product = 1;
#pragma unroll
  for (int level = 0; level < LEVELS; ++level) {
    double sum = 0;
    for (int64 i = threadIdx.x; i < p.counts[level]; i += WARP) {
      sum += partials[p.starts[level] + plane * p.counts[level] + i];
    }
    means[level] = team_sum(sum, WARP);
    product *= pow(means[level] <= 0 ? 0 : means[level], p.weights[level]);
  }
  if (threadIdx.x > 0) return;
  products[plane] = product;
  if (!slopes) return;
#pragma unroll
  for (int level = 0; level < LEVELS; ++level) {
    const double slope = p.weights[level] * product / means[level];
    slopes[plane * LEVELS + level] = means[level] <= 0 ? 0 : slope;
  }
}
