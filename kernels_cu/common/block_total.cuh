// A sum over a block that all its threads need.
#ifndef CUPYOPS_BLOCK_TOTAL_CUH
#define CUPYOPS_BLOCK_TOTAL_CUH

#include "common/reduce.cuh"

struct BlockTotal {
  double warp_sums[WARP];
  double total;
};

// The sum in every thread, through the block's shared memory. Every thread must call it.
__device__ __forceinline__ double block_total(double v) {
  BlockTotal& shared = shared_memory<BlockTotal>();
  const double total = block_sum(v, shared.warp_sums);
  if (threadIdx.x == 0) shared.total = total;
  __syncthreads();
  return shared.total;
}

#endif
