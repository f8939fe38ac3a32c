// The luma of colours that have a range of 1, after BT.601. ops/ssim/pair.py has the same numbers.
//
// Compile-time: Real, LUMA (whether images are scored by their luma).
#ifndef CUPYOPS_LUMA_CUH
#define CUPYOPS_LUMA_CUH

#include "common/pixel.cuh"

[[maybe_unused]] constexpr Real LUMA_OF_BLACK = 16.0 / 255;
[[maybe_unused]] constexpr Real LUMA_RANGE = 219.0 / 255;  // the sum of the weights

// The channels that make up one value of what is scored.
[[maybe_unused]] constexpr int COLOURS = LUMA ? 3 : 1;

__device__ __forceinline__ Real colour_weight(int colour) {
  return !LUMA ? 1 : colour == 0 ? 65.481 / 255 : colour == 1 ? 128.553 / 255 : 24.966 / 255;
}

#endif
