// Sums in a fixed order, so that the same input gives the same bits.
#ifndef CUPYOPS_REDUCE_CUH
#define CUPYOPS_REDUCE_CUH

#include "common/pixel.cuh"

// The sum over each aligned team of `lanes`, a power of two up to a warp. Every lane must call it.
// It is in float64 unless T is named.
template <typename T = double>
__device__ __forceinline__ T team_sum(decltype(T()) v, int lanes) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    v += __shfl_xor_sync(0xffffffff, v, distance);
  }
  return v;
}

// The sum over a block of whole warps, in thread 0. Every thread must call it.
__device__ __forceinline__ double block_sum(double v, double (&warp_sums)[WARP]) {
  v = team_sum(v, WARP);
  if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = v;
  __syncthreads();
  if (threadIdx.x >= WARP) return 0;
  return team_sum(threadIdx.x < blockDim.x / WARP ? warp_sums[threadIdx.x] : 0, WARP);
}

#endif
