// The stored types, under their NumPy names, and conversion to and from the working type.
#ifndef CUPYOPS_PIXEL_CUH
#define CUPYOPS_PIXEL_CUH

#include "common/intrinsics.cuh"

[[maybe_unused]] constexpr int WARP = 32;

using uint8 = unsigned char;
using uint16 = unsigned short;
using int16 = short;
using int32 = int;
using uint32 = unsigned;
using int64 = long long;
using float32 = float;
using float64 = double;

struct float16 {
  uint16 bits;

  float16() = default;
  __device__ explicit float16(float v) : bits(float_to_half_bits(v)) {}
  __device__ operator float() const { return half_bits_to_float(bits); }
};

struct bfloat16 {
  uint16 bits;

  bfloat16() = default;
  __device__ explicit bfloat16(float v) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(v));
#else
    const unsigned wide = __float_as_uint(v);
    const unsigned to_nearest_even = 0x7fff + (wide >> 16 & 1);
    bits = v != v ? 0x7fff : (wide + to_nearest_even) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// The range of an integer type of image. It is empty for the other types.
template <typename T>
constexpr int LOWEST = 0;
template <>
constexpr int LOWEST<int16> = -32768;

template <typename T>
constexpr int HIGHEST = 0;
template <>
constexpr int HIGHEST<uint8> = 255;
template <>
constexpr int HIGHEST<uint16> = 65535;
template <>
constexpr int HIGHEST<int16> = 32767;

// The T nearest to v, with ties to even. Integers are clipped to their range, and NaN becomes 0.
template <typename T, typename From>
__device__ __forceinline__ T rounded(From v) {
  constexpr bool WHOLE = From(0.5) == 0;
  if constexpr (HIGHEST<T> == 0 || WHOLE) {
    return T(v);
  } else {
    const int nearest = sizeof(v) == 4 ? __float2int_rn(v) : v == v ? __double2int_rn(v) : 0;
    return min(max(nearest, LOWEST<T>), HIGHEST<T>);
  }
}

__device__ __forceinline__ int64 multiply_wide(int32 a, int64 b) {
  return a * b;
}

__device__ __forceinline__ double power_of_two(double v) {
  return exp2(v);
}

__device__ __forceinline__ double magnitude(double v) {
  return fabs(v);
}

__device__ __forceinline__ double saturated(double v) {
  return fmin(fmax(v, 0.0), 1.0);
}

__device__ __forceinline__ double square_root(double v) {
  return sqrt(v);
}

__device__ __forceinline__ double reciprocal(double v) {
  return 1.0 / v;
}

#endif
