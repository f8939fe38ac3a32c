// The lowest and the highest element of each row, as a pair for each of the row's blocks.
//
// A second launch, with one block for each row of pairs, gives the row's own. A NaN makes both NaN.
// Bound by memory bandwidth.
//
// Compile-time: Real.
#include "common/pixel.cuh"

struct Rows {
  int64 length;
  int blocks;  // for each row
};

struct Range {
  Real low, high;

  __device__ void add(Real other_low, Real other_high) {
    low = other_low < low || other_low != other_low ? other_low : low;
    high = other_high > high || other_high != other_high ? other_high : high;
  }

  __device__ void share_in_warp() {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
      const Real other_low = __shfl_xor_sync(0xffffffff, low, distance);
      add(other_low, __shfl_xor_sync(0xffffffff, high, distance));
    }
  }
};

extern "C" __global__ void extremes(const Rows p, const Real* __restrict__ in,
                                    Range* __restrict__ out) {
  in += blockIdx.x / p.blocks * p.length;
  Range range = {in[0], in[0]};
  const int64 step = int64(p.blocks) * blockDim.x;
#pragma unroll 4
  for (int64 i = blockIdx.x % p.blocks * blockDim.x + threadIdx.x; i < p.length; i += step) {
    range.add(in[i], in[i]);
  }
  range.share_in_warp();
  Range* const of_warps = &shared_memory<Range>();
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = range;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  range = of_warps[threadIdx.x % (blockDim.x / WARP)];
  range.share_in_warp();
  if (threadIdx.x == 0) out[blockIdx.x] = range;
}
