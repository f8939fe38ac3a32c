// A value times a mask, of which a 0 also removes NaN and infinity.
//
// Compile-time: Real.
#ifndef CUPYOPS_MASK_CUH
#define CUPYOPS_MASK_CUH

#include "common/pixel.cuh"

template <typename T>
__device__ __forceinline__ Real masked(T mask, Real value) {
  return Real(mask) == 0 ? 0 : Real(mask) * value;
}

__device__ __forceinline__ Real masked(bool mask, Real value) {
  return mask ? value : 0;
}

#endif
