// Finds what to subtract from a tile's data before it is squared.
//
// Variances computed from float32 moments cancel on data far from zero. So each plane of a tile is
// sampled, and if even the sample nearest zero is beyond FAR, that sample is its offset. Taking the
// nearest means that outliers and NaNs leave ordinary data alone.
//
// Compile-time: THREADS, L1.
#ifndef CUPYOPS_OFFSET_CUH
#define CUPYOPS_OFFSET_CUH

#include "ssim/column.cuh"

// A float with its sign moved to the lowest bit. Keys sort by magnitude, infinity and NaN last.
using Key = unsigned;

constexpr Key FAR = 0x80000000;         // 2.0, in units of the data range
constexpr Key NOT_FINITE = 0xff000000;  // infinity

__device__ __forceinline__ Key key_of(float v) {
  return __float_as_uint(v) << 1 | __float_as_uint(v) >> 31;
}

__device__ __forceinline__ bool is_far(Key key) {
  return FAR < key && key < NOT_FINITE;
}

// The sample nearest zero among a few in rows [first, end), finite if any of those rows is.
template <typename T>
__device__ __forceinline__ Key sample(const Column<const T>& column, Real scale, int first,
                                      int end) {
  constexpr int SAMPLES = 4;
  const auto key_at = [&](int row) { return key_of(float(Real(column[row]) * scale)); };
  Key key = NOT_FINITE;
#pragma unroll
  for (int i = 0; i < SAMPLES; ++i) {
    key = min(key, key_at(first + (end - 1 - first) * i / (SAMPLES - 1)));
  }
#pragma unroll 1
  for (int row = first; row < end && key == NOT_FINITE; ++row) {
    key = min(key, key_at(row));
  }
  return key;
}

// The offset of this thread's plane. Every thread must call it; `keys` has a place for each.
__device__ __forceinline__ float agree_on_offset(Key key, int leader, Key* keys) {
  keys[threadIdx.x] = NOT_FINITE;
  if (!__syncthreads_or(is_far(key))) return 0;
  atomicMin(&keys[leader], key);
  __syncthreads();
  key = keys[leader];
  return is_far(key) ? __uint_as_float(key >> 1 | key << 31) : 0;
}

struct Offsets {
  float x, y;
};

__device__ __forceinline__ Offsets agree_on_offsets(Key key_x, Key key_y, int leader,
                                                    Key (&keys)[2][THREADS]) {
  const float x = agree_on_offset(key_x, leader, keys[0]);
  const float y = agree_on_offset(key_y, leader, keys[1]);
  // The L1 term needs a difference of exactly 0 from equal pixels, so near offsets become one.
  return {x, L1 && key_of(x - y) <= FAR ? x : y};
}

#endif
