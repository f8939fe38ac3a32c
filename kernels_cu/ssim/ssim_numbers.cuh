// SSIM's weight and data range, where a compiled program has them in an array and not on the host.
//
// Compile-time: Number (the array's type).
#ifndef CUPYOPS_SSIM_NUMBERS_CUH
#define CUPYOPS_SSIM_NUMBERS_CUH

#include "common/pixel.cuh"

// The array has the weight and then the range, for each call of a stack.
struct Numbers {
  int64 calls;
  int64 call_stride;

  // Where each call has an equal share of the blocks.
  __device__ __forceinline__ int64 call_of_block() const {
    return blockIdx.x / (gridDim.x / unsigned(calls));
  }

  __device__ __forceinline__ double weight(const Number* array, int64 call) const {
    return array[call * call_stride];
  }

  __device__ __forceinline__ double scale(const Number* array, int64 call) const {
    return 1 / double(array[call * call_stride + 1]);
  }
};

#endif
