// The mode-seeking loss, from the partial sums of the images' and the latents' distances. It also
// gives the loss's slope by each group's two sums, which is all that the backward pass needs.
//
// There is a block for each call of a stack. Teams of `lanes` threads take a group each. Bound by
// the launch.
//
// Compile-time: Real (the result's type).
#include "common/pixel.cuh"
#include "common/reduce.cuh"

struct ModeSeeking {
  int64 groups;     // of a call
  int64 counts[2];  // of a group's partial sums, for the images and for the latents
  double sizes[2];  // of a call's whole arrays
  double eps;
  int lanes;
  int per_sample;
};

// The sum of a group's partial sums, in its team's first lane. Every thread must call it.
__device__ __forceinline__ double group_sum(const double* partials, int64 group, int64 count,
                                            const ModeSeeking& p, double (&warp_sums)[WARP]) {
  const int lane = threadIdx.x % p.lanes;
  double sum = 0;
#pragma unroll 8
  for (int64 i = group < p.groups ? lane : count; i < count; i += p.lanes) {
    sum += partials[(blockIdx.x * p.groups + group) * count + i];
  }
  sum = team_sum(sum, min(p.lanes, WARP));
  if (p.lanes <= WARP) return sum;
  if (lane % WARP == 0) warp_sums[threadIdx.x / WARP] = sum;
  __syncthreads();
  for (int warp = 1; lane == 0 && warp < p.lanes / WARP; ++warp) {
    sum += warp_sums[threadIdx.x / WARP + warp];
  }
  __syncthreads();
  return sum;
}

extern "C" __global__ void __launch_bounds__(1024)
    mode_seeking(const ModeSeeking p, const double* image_partials, const double* latent_partials,
                 Real* loss, Real* slopes) {
  double (&warp_sums)[WARP] = shared_memory<double[WARP]>();
  const double per_image = 1 / p.sizes[0], per_latent = 1 / p.sizes[1];
  double total = 0;
  for (int64 first = 0; first < p.groups; first += blockDim.x / p.lanes) {
    const int64 group = first + threadIdx.x / p.lanes;
    const double image_sum = group_sum(image_partials, group, p.counts[0], p, warp_sums);
    const double latent_sum = group_sum(latent_partials, group, p.counts[1], p, warp_sums);
    if (group >= p.groups || threadIdx.x % p.lanes) continue;
    const double images = image_sum * p.groups * per_image;
    const double latents = latent_sum * p.groups * per_latent;
    const double below = images + (p.per_sample ? p.eps : p.eps * latents);
    // 0 / 0 counts as 0, and has no slope.
    const double inverse = below == 0 && latents == 0 ? 0 : 1 / below;
    total += latents * inverse;
    if (!slopes) continue;
    Real* pair = slopes + 2 * (blockIdx.x * p.groups + group);
    pair[0] = -latents * inverse * inverse * per_image;
    pair[1] = (p.per_sample ? inverse : images * inverse * inverse) * per_latent;
  }
  total = block_sum(total, warp_sums);
  if (threadIdx.x == 0) loss[blockIdx.x] = total / p.groups;
}
