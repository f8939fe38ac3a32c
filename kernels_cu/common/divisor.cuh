// A number, with what it takes to divide by it in two instructions.
#ifndef CUPYOPS_DIVISOR_CUH
#define CUPYOPS_DIVISOR_CUH

#include "common/pixel.cuh"

struct Divisor {
  unsigned value;
  unsigned multiplier;
  unsigned shift;

  // For n below 2^31.
  __device__ __forceinline__ int quotient(int n) const {
    return unsigned((unsigned long long)(2u * n) * multiplier >> 32) >> shift;
  }

  // Divides n in place, and returns the remainder.
  __device__ __forceinline__ int take(int32& n) const {
    const int whole = n;
    n = quotient(whole);
    return whole - n * value;
  }

  __device__ __forceinline__ int take(int64& n) const {
    const int64 whole = n;
    n = whole / value;
    return whole - n * value;
  }
};

#endif
