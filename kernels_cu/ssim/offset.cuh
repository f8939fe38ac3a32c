// Finds what to subtract from a tile's data before it is squared.
//
// Variances computed from float32 moments cancel on data far from zero. So each plane of a tile is
// sampled, and if even the sample nearest zero is beyond FAR, that sample is its offset. Taking the
// nearest means that outliers and NaNs leave ordinary data alone.
//
// Compile-time: THREADS, L1.
#ifndef CUPYOPS_OFFSET_CUH
#define CUPYOPS_OFFSET_CUH

#include "ssim/ssim_columns.cuh"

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

// The sample nearest zero among a few in rows [first, end), finite if any of those rows is. Pixels
// that a mask turns into zeros say nothing about the data, and are passed over.
template <typename T>
__device__ __forceinline__ Key sample(const Signal<T>& signal, const Column<const Mask>& mask,
                                      Real scale, int first, int end) {
  constexpr int SAMPLES = 4;
  bool met_hole = false;
  const auto key_at = [&](int row) {
    const Real weight = ZEROES ? Real(mask[row]) : 1;
    const Key key = key_of(float(Real(signal[row]) * (ZEROES ? weight * scale : scale)));
    met_hole |= weight == 0;
    return weight == 0 ? NOT_FINITE : key;
  };
  Key key = NOT_FINITE;
#pragma unroll
  for (int i = 0; i < SAMPLES; ++i) {
    key = min(key, key_at(first + (end - 1 - first) * i / (SAMPLES - 1)));
  }
  // Holes are common and large, and a search through one would hold up the whole block.
#pragma unroll 1
  for (int row = first; row < end && key == NOT_FINITE && !met_hole; ++row) {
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

// The offsets of this thread's plane, from rows [first, end). Every thread must call it.
__device__ __forceinline__ Offsets agree_on_offsets(const Inputs& in, Real scale_x, Real scale_y,
                                                    int first, int end, int leader,
                                                    Key (&keys)[2][THREADS]) {
  const Key key_x = sample(in.x, in.mask, scale_x, first, end);
  const Key key_y = sample(in.y, in.mask, scale_y, first, end);
  const float x = agree_on_offset(key_x, leader, keys[0]);
  const float y = agree_on_offset(key_y, leader, keys[1]);
  // The L1 term needs a difference of exactly 0 from equal pixels, so near offsets become one.
  return {x, L1 && key_of(x - y) <= FAR ? x : y};
}

#endif
